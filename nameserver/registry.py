"""What all of a daemon's links share: the store, who watches whom, and who is attached here."""

from typing import Protocol

from mobistream.discovery import messages as m
from nameserver.accounts import Accounts
from nameserver.limits import Limits
from nameserver.store import Store


class Watcher(Protocol):
    def on_change(self, id: str) -> None: ...


class Attachment(Protocol):
    """The link on which an instance last published."""

    ttl: float

    def invite(self, incoming: m.Incoming) -> bool: ...

    def close(self) -> None: ...


class Registry:
    def __init__(self, store: Store, limits: Limits) -> None:
        self.store = store
        self.limits = limits
        self.accounts = Accounts(limits)
        self.attachments: dict[str, dict[bytes, Attachment]] = {}  # by id and instance
        self._watchers: dict[str, dict[Watcher, None]] = {}

    async def records(self, id: str) -> m.Records:
        records = await self.store.get(id)
        if len(records) > m.MAX_INSTANCES:
            # An instance that serves nothing loses least by not being found: it does the dialling.
            ranked = sorted(records, key=lambda record: (not record.services, not record.attached))
            records = tuple(ranked[: m.MAX_INSTANCES])
        return m.Records(id, records)

    def ttls(self, id: str) -> list[float]:
        """Those of the id's attached instances."""
        here = [attachment.ttl for attachment in self.attachments.get(id, {}).values()]
        return [*here, *self.store.ttls_elsewhere(id)]

    def watch(self, id: str, watcher: Watcher) -> None:
        self._watchers.setdefault(id, {})[watcher] = None

    def unwatch(self, id: str, watcher: Watcher) -> None:
        del self._watchers[id][watcher]
        if not self._watchers[id]:
            del self._watchers[id]

    def on_change(self, id: str) -> None:
        for watcher in self._watchers.get(id, ()):
            watcher.on_change(id)

    def attach(self, id: str, instance: bytes, attachment: Attachment) -> None:
        """An older link of that instance is dead, whether or not it knows, and is closed."""
        attachments = self.attachments.setdefault(id, {})
        older, attachments[instance] = attachments.get(instance), attachment
        if older and older is not attachment:
            older.close()

    def detach(self, id: str, instance: bytes, attachment: Attachment) -> None:
        attachments = self.attachments.get(id, {})
        if attachments.get(instance) is attachment:
            del attachments[instance]
            if not attachments:
                del self.attachments[id]
