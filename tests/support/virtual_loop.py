"""An event loop whose clock jumps to the next timer, and whose processes can be frozen.

looptime fakes only the clock. async-solipsism adds sockets, but none that can be delayed, reset
or black-holed, and it cannot stop one party's callbacks while the others run.
"""

import asyncio
import contextvars
import heapq
import itertools

START_S = 1000.0
# Each turn of the loop takes time, so that a deadline missed by rounding is met on the next.
_TURN_S = 1e-6
_PROCESS = contextvars.ContextVar("process", default=None)


class Process:
    """Whatever a callback in its context schedules is its own too."""

    def __init__(self):
        self.context = contextvars.Context()
        self.context.run(_PROCESS.set, self)
        self.held = None  # while it is frozen, the callbacks that fell due
        self.callbacks = 0  # that have run
        self.is_cut_off = False
        self.undelivered = []  # what to call when it no longer is

    def run(self, function, *args, **options):
        self.callbacks += 1
        return self.context.copy().run(function, *args, **options)

    def spawn(self, coroutine):
        return asyncio.get_running_loop().create_task(coroutine, context=self.context.copy())

    def owns(self, handle):
        return handle._context.get(_PROCESS) is self


def current_process():
    return _PROCESS.get()


class VirtualLoop(asyncio.BaseEventLoop):
    def __init__(self, network):
        super().__init__()
        self.network = network(self)
        self.create_connection = self.network.connect
        self.create_server = self.network.listen
        self.on_step = None  # called when all that is due has run, before the clock jumps
        self._now_s = START_S
        self._timers = []
        self._order = itertools.count()
        self._nobody = Process()

    def time(self):
        return self._now_s

    def call_at(self, when, callback, *args, context=None):
        timer = asyncio.TimerHandle(when, callback, args, self, context)
        heapq.heappush(self._timers, (when, next(self._order), timer))
        return timer

    def timers(self, process):
        return [t for _, _, t in self._timers if not t.cancelled() and process.owns(t)]

    def freeze(self, process):
        if process.held is None:
            process.held = []

    def thaw(self, process):
        if process.held is not None:
            self._ready.extend(process.held)
            process.held = None

    def run_in_executor(self, executor, function, *args):
        done = self.create_future()
        try:
            done.set_result(function(*args))
        except Exception as error:
            done.set_exception(error)
        return done

    def _write_to_self(self):
        pass

    def _run_once(self):
        ready, timers = self._ready, self._timers
        if not ready and not self._stopping:
            if self.on_step is not None:
                self.on_step()
            while timers and timers[0][2]._cancelled:
                heapq.heappop(timers)
            if not ready:
                assert timers, "every task waits, and no timer is left to wake one"
                self._now_s = max(self._now_s, timers[0][0])
        self._now_s = now = self._now_s + _TURN_S
        while timers and timers[0][0] <= now:
            ready.append(heapq.heappop(timers)[2])
        for _ in range(len(ready)):
            handle = ready.popleft()
            if handle._cancelled:
                continue
            process = handle._context.get(_PROCESS, self._nobody)
            if process.held is None:
                process.callbacks += 1
                handle._run()
            else:
                process.held.append(handle)
