"""What must hold for any frames that reach a session."""

from mobistream import Reason
from mobistream.protocol import frames as f
from mobistream.protocol.checkpoints import largest_window
from mobistream.protocol.handshake import Parameters
from mobistream.protocol.reasons import Loss
from mobistream.protocol.session import Lifecycle, Session
from mobistream.protocol.windows import Budget, Share, Window
from tests.fuzz.frames import TOKEN, WRAP, parse
from tests.protocol.pair import taken

WINDOW = 4
SHUTDOWN = Loss(Reason.SHUTDOWN, by_peer=False)


def check_session(data):
    """Give the reason for which the session ended, if it did.

    The peer dials a new link for each `start` or `resume`, and we dial one for each `resume_ok`. So
    that a fuzzer can steer our end too, `query` also makes us dial, and `dead` makes us drain.
    """
    frames = parse(f.SESSION, [data])
    if isinstance(frames, str) or not frames:
        return None
    accepts = isinstance(frames[0], f.Start)
    wrap, budget = frames[0].wrap if accepts else WRAP, Budget(4 * WINDOW)
    window = Window.create(WINDOW, min(2 * WINDOW, largest_window(wrap)), Share(budget), 0)
    session = Session(Parameters(TOKEN, not accepts, wrap, 60.0), window)
    session.write([b"123456789"])
    offered = got = 0
    for step, frame in enumerate(frames, 1):
        now = step / 20
        _give(session, frame, step, now)
        if now >= session.deadline:
            session.expire(now)
        _transmit(session, now)
        offered += len(frame) if type(frame) is bytes else 0
        got += sum(len(event) for event in taken(session.events) if type(event) is bytes)
        assert got <= offered
        assert session.room <= window.size < wrap and budget.left >= 0
        if session.state is Lifecycle.CLOSED:
            break
    reason = session.loss and session.loss.reason
    session.give_up(SHUTDOWN)
    assert budget.left == 4 * WINDOW
    return reason


def _give(session, frame, new_link, now):
    if isinstance(frame, f.Start | f.Resume):
        session.accepted(new_link, frame, now, 0.1)
    elif isinstance(frame, f.ResumeOk):
        _dial(session, new_link, now)
        session.received(new_link, [frame], now)
    elif session.link:
        session.received(session.link, [frame], now)
        if session.state is Lifecycle.OPEN and isinstance(frame, f.Query):
            _dial(session, new_link, now)
        elif isinstance(frame, f.Dead):
            session.close(SHUTDOWN, drain=True)


def _dial(session, link, now):
    check_parses([session.dialled(link, now, 0.1)])
    _transmit(session, now)


def _transmit(session, now):
    while frames := session.transmit(now, room=3):
        check_parses(frames)


def check_parses(frames):
    parsed = parse(f.SESSION, [f.SESSION.encode([f.SESSION.hello, *frames])])
    assert isinstance(parsed, list) and b"" not in parsed
