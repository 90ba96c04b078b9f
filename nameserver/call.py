"""One relayed connection, from the request on: who is at its ends, and who may yet answer."""

from mobistream.discovery import messages as m
from mobistream.protocol.parameters import milliseconds
from nameserver.accounts import Account
from nameserver.splice import Splice
from nameserver.trunk import AcceptFor, Joined, RelayFor


class Call(Splice):
    def __init__(self, target: str | None, silence: float, chances: int) -> None:
        super().__init__()
        self.target = target  # who may accept it here
        self.silence = silence
        self.chances = chances  # how many of those who were asked have yet to say no
        self.refusal = "the peer did not answer"
        self.accounts: dict[str, Account] = {}  # an id may call itself
        self.payer: Account | None = None
        self.ids: list[str] = []  # whom each end stands for
        self.greetings: list[object] = []  # what each end began with: None if we dialled it

    @property
    def settled(self) -> bool:
        return len(self.ends) == 2 or not self.chances or self.ends[0].link.error is not None

    def refuse(self, detail: str) -> None:
        self.chances = 0 if detail == m.DECLINED else self.chances - 1
        if not self.chances:
            self.refusal = detail
            self.stir()

    def announce(self) -> None:
        """Tell the ends that asked. A replica that did learns whom it has got, too."""
        for end, greeting, other in zip(self.ends, self.greetings, reversed(self.ids), strict=True):
            if isinstance(greeting, RelayFor | AcceptFor):
                end.link.send([Joined(other, milliseconds(self.silence)), m.Spliced()])
            elif greeting:
                end.link.send([m.Spliced()])

    def charge(self, account: Account | None) -> None:
        """Count it among that id's relays, and no other's."""
        if self.payer:
            self.payer.relays -= 1
        if account:
            account.relays += 1
        self.payer = account

    def revoke(self, detail: str) -> None:
        self.cut()
