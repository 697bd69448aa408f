"""Delivers Ctrl-C at chosen points of a call, among exactly those at which this Python looks for signals."""

import _thread
import signal
import sys


class _Pending:
    """`_Pending()[number]` makes a signal pending. After a call, Python would deliver it at once."""

    __getitem__ = staticmethod(_thread.interrupt_main)


def interrupted(call, strikes):
    """Asks `strikes(frame)` at each point until it says yes. Gives whether it did, and the exception that came out."""
    pending, is_armed, has_struck = _Pending(), True, False

    def at_point(number, frame):
        nonlocal has_struck
        if is_armed and frame.f_code.co_filename != __file__ and strikes(frame):
            has_struck = True
            signal.getsignal(signal.SIGINT)(signal.SIGINT, frame)
        elif is_armed:
            pending[signal.SIGTERM]

    handlers = {signal.SIGINT: signal.default_int_handler, signal.SIGTERM: at_point}
    before = {number: signal.signal(number, handler) for number, handler in handlers.items()}
    hook, sys.unraisablehook = sys.unraisablehook, lambda event: None  # Python drops an interrupt inside a destructor
    try:
        pending[signal.SIGTERM]
        call()
        is_armed = False
        return has_struck, None
    except KeyboardInterrupt as error:
        assert signal.getsignal(signal.SIGINT) is signal.default_int_handler
        return has_struck, error
    finally:
        is_armed, sys.unraisablehook = False, hook
        for number, handler in before.items():
            signal.signal(number, handler)


class Points:
    """Chooses a new point on each run: the first `passes` passes of each instruction in the files that are wanted."""

    def __init__(self, passes=sys.maxsize, files=("",)):
        self._passes, self._files, self.struck = passes, files, set()

    def next_run(self):
        counts = {}

        def strikes(frame):
            place = frame.f_code.co_filename, frame.f_code.co_firstlineno, frame.f_lasti
            count = counts[place] = counts.get(place, 0) + 1
            if count > self._passes or (place, count) in self.struck:
                return False
            if not any(part in place[0].replace("\\", "/") for part in self._files):
                counts[place] = self._passes
                return False
            self.struck.add((place, count))
            self.where = f"{frame.f_code.co_filename}:{frame.f_lineno}, pass {count}"
            return True

        return strikes
