"""Host code's streams, events and graphs. Work runs at once, unless its stream is capturing."""

import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from refcheck.emulator import streams
from refcheck.emulator.patching import patched
from refcheck.emulator.runtime.calls import Call, CallError, Error
from refcheck.emulator.stream_order import Order
from refcheck.emulator.streams import DEFAULT_STREAM, Stream

Task = Callable[[Stream], None]
_LEGACY = 1


@dataclass(frozen=True)
class _Node:
    task: Task | None
    after: frozenset[int]


# By their handles, each after those that it waits for.
_Graph = dict[int, _Node]


@dataclass(frozen=True)
class _Capture:
    graph: int
    # The nodes that the stream's next work waits for.
    last: frozenset[int] = frozenset()


class _Event(streams.StreamEvent):
    def __init__(self, is_timed: bool) -> None:
        super().__init__()
        self.is_timed = is_timed
        self.capture: _Capture | None = None


class Queues:
    order: Order

    def __init__(self) -> None:
        self._numbers = itertools.count(2**36, 16)
        self._events: dict[int, _Event] = {}
        self._graphs: dict[int, _Graph] = {}
        self._destroyed: set[Stream] = set()
        self._captures: dict[Stream, _Capture] = {}
        # The graphs that are captured in the global mode, and how many threads have left that.
        self._strict: set[int] = set()
        self._relaxed_threads = 0

    def _stream(self, call: Call, stream: Stream) -> Stream:
        if stream in self._destroyed:
            raise call.refused(Error.INVALID_HANDLE, "its stream was destroyed")
        if not streams.exists(stream):
            raise call.refused(Error.INVALID_HANDLE, "its stream was never created")
        if stream in (DEFAULT_STREAM, _LEGACY) and any(map(streams.is_blocking, self._captures)):
            reason = "it uses the default stream while a blocking stream is being captured"
            raise call.refused(Error.CAPTURE_IMPLICIT, reason)
        return stream

    def _event(self, call: Call, handle: int) -> _Event:
        if handle not in self._events:
            raise call.refused(
                Error.INVALID_HANDLE, "its event was never created, or was destroyed"
            )
        return self._events[handle]

    def _graph(self, call: Call, handle: int) -> _Graph:
        if handle not in self._graphs:
            raise call.refused(Error.INVALID_VALUE, "its graph was never created, or was destroyed")
        return self._graphs[handle]

    def submit(self, call: Call, stream: Stream, task: Task | None) -> None:
        if capture := self._captures.get(self._stream(call, stream)):
            self._graphs[capture.graph][node := next(self._numbers)] = _Node(task, capture.last)
            self._captures[stream] = _Capture(capture.graph, frozenset([node]))
        elif task:
            # A task that may depend on a callback runs that itself.
            if not self.order.may_overtake(stream):
                self.order.make_ready(stream)
            task(stream)

    def require_no_capture(self, call: Call, stream: Stream | None = None) -> None:
        if self._captures if stream is None else self._stream(call, stream) in self._captures:
            raise call.refused(Error.CAPTURE_UNSUPPORTED, "it waits for a stream that is capturing")

    def require_safe(self, call: Call) -> None:
        """For a call that a graph cannot replay."""
        is_strict = any(each.graph in self._strict for each in self._captures.values())
        if is_strict and not self._relaxed_threads:
            reason = "a stream is being captured; do it before, or use its stream-ordered form"
            raise call.refused(Error.CAPTURE_UNSUPPORTED, reason)

    # The rest serve the requests of the same names.

    def create_stream(self, call: Call, is_non_blocking: int) -> Stream:
        return streams.new_stream(not is_non_blocking)

    def is_non_blocking(self, call: Call, stream: Stream) -> bool:
        return not streams.is_blocking(self._stream(call, stream))

    def destroy_stream(self, call: Call, stream: Stream) -> None:
        if stream == DEFAULT_STREAM:
            raise CallError(Error.INVALID_HANDLE)
        self._destroyed.add(self._stream(call, stream))

    def create_event(self, call: Call, is_timed: int) -> int:
        self._events[handle := next(self._numbers)] = _Event(bool(is_timed))
        return handle

    def destroy_event(self, call: Call, handle: int) -> None:
        self._event(call, handle)
        del self._events[handle]

    def record(self, call: Call, handle: int, stream: Stream) -> None:
        event = self._event(call, handle)
        event.capture = self._captures.get(self._stream(call, stream))
        if not event.capture:
            self.order.record(event, stream)

    def wait(self, call: Call, stream: Stream, handle: int) -> None:
        event, own = self._event(call, handle), self._captures.get(self._stream(call, stream))
        if event.capture and any(c.graph == event.capture.graph for c in self._captures.values()):
            last = event.capture.last | (own.last if own else frozenset())
            self._captures[stream] = _Capture(event.capture.graph, last)
        else:
            self.order.wait(stream, event)

    def synchronize_event(self, call: Call, handle: int) -> None:
        self.order.synchronize(self._event(call, handle))

    def query_event(self, call: Call, handle: int) -> bool:
        return self.order.query(self._event(call, handle))

    def elapsed(self, call: Call, *handles: int) -> int:
        """In nanoseconds of the emulator's."""
        start, end = (self._event(call, handle) for handle in handles)
        if start.seconds is None or end.seconds is None or not (start.is_timed and end.is_timed):
            reason = "both events must have been recorded, and have timing"
            raise call.refused(Error.INVALID_HANDLE, reason)
        self.order.require_complete(end, call.name, call.place)
        return round(1e9 * (end.seconds - start.seconds))

    def create_graph(self, call: Call) -> int:
        self._graphs[handle := next(self._numbers)] = {}
        return handle

    def clone_graph(self, call: Call, handle: int) -> int:
        self._graphs[clone := next(self._numbers)] = dict(self._graph(call, handle))
        return clone

    def destroy_graph(self, call: Call, handle: int) -> None:
        self._graph(call, handle)
        del self._graphs[handle]

    def nodes_of(self, call: Call, handle: int) -> list[int]:
        return list(self._graph(call, handle))

    def update_graph(self, call: Call, handle: int, model: int) -> None:
        own, new = self._graph(call, handle), self._graph(call, model)
        same = dict(zip(new, own, strict=False))
        if len(own) != len(new) or any(
            own[same[n]].after != {same[each] for each in node.after} for n, node in new.items()
        ):
            raise CallError(Error.GRAPH_UPDATE)
        own.update({same[n]: _Node(node.task, own[same[n]].after) for n, node in new.items()})

    def begin_capture(self, call: Call, stream: Stream, is_global: int) -> None:
        if stream in (DEFAULT_STREAM, _LEGACY):
            raise call.refused(Error.CAPTURE_UNSUPPORTED, "the default stream cannot be captured")
        if self._stream(call, stream) in self._captures:
            raise call.refused(Error.ILLEGAL_STATE, "its stream is capturing already")
        self._captures[stream] = _Capture(graph := self.create_graph(call))
        if is_global:
            self._strict.add(graph)

    def exchange_capture_mode(self, call: Call, was_relaxed: int, is_relaxed: int) -> None:
        self._relaxed_threads += is_relaxed - was_relaxed

    def is_capturing(self, call: Call, stream: Stream) -> bool:
        return stream in self._captures

    def end_capture(self, call: Call, stream: Stream) -> int:
        if (own := self._captures.get(stream)) is None:
            raise call.refused(Error.ILLEGAL_STATE, "its stream is not capturing")
        self._captures = {s: c for s, c in self._captures.items() if c.graph != own.graph}
        graph = self._graphs[own.graph]
        if set(graph).difference(own.last, *(node.after for node in graph.values())):
            reason = "a stream that joined the capture has work which this one does not wait for"
            raise call.refused(Error.CAPTURE_UNJOINED, reason)
        return own.graph

    def begin_node_after(self, call: Call, handle: int, after: Sequence[int]) -> Stream:
        if not set(after) <= self._graph(call, handle).keys():
            raise call.refused(Error.INVALID_VALUE, "it depends on a node of no such graph")
        self._captures[stream := streams.new_stream(False)] = _Capture(handle, frozenset(after))
        return stream

    def end_node(self, call: Call, stream: Stream) -> int:
        graph, last = self._graphs[self._captures[stream].graph], self._captures[stream].last
        if call.name == "cudaGraphAddEmptyNode" or len(last) != 1:
            self.submit(call, stream, None)
        del self._captures[stream]
        return next(reversed(graph))

    def set_node(self, call: Call, handle: int, node: int, model: int, scratch: int) -> None:
        """With no handle, in the graph to which the node was added."""
        task = self._graphs.pop(scratch)[model].task
        graphs = [self._graph(call, handle)] if handle else self._graphs.values()
        if (graph := next((each for each in graphs if node in each), None)) is None:
            raise call.refused(Error.INVALID_VALUE, "its graph has no such node")
        graph[node] = _Node(task, graph[node].after)

    def launch_graph(self, call: Call, handle: int, stream: Stream) -> None:
        graph = dict(self._graph(call, handle))

        def run(stream: Stream) -> None:
            order, start = self.order, self.order.record(streams.StreamEvent(), stream)
            ends: dict[int, streams.StreamEvent] = {}
            # A chain of nodes stays on one stream, which keeps the clocks small.
            tips: dict[int, Stream] = {}
            for number, node in graph.items():
                inherited = next((tips.pop(each) for each in node.after if each in tips), None)
                own = tips[number] = inherited or streams.new_stream(is_blocking=False)
                for event in (start, *(ends[each] for each in node.after)):
                    order.wait(own, event)
                if node.task:
                    # A pause would make the host ask for the whole graph again.
                    with patched([(order.backlog, "pause", lambda: False)]):
                        order.make_ready(own)
                        node.task(own)
                ends[number] = order.record(streams.StreamEvent(), own)
            order.merge(stream, tips.values())

        self.submit(call, stream, run)
