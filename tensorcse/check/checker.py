"""The check: run the original and the result on the same inputs, and compare."""

import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from tensorcse.check import seeding
from tensorcse.check.comparing import MismatchError, compare
from tensorcse.check.samples import Sample, SampleSearch
from tensorcse.check.signature import Feeds, Shapes, load_feeds, require_shapes, signature_of
from tensorcse.errors import CheckError, InputError
from tensorcse.onnx_files import writing
from tensorcse.onnx_files.model import OnnxModel
from tensorcse.onnx_files.reading import naming
from tensorcse.report import CheckedRun
from tensorcse.support.text import printable, show_shapes
from tensorcse.targets.onnxruntime.running import time_limits
from tensorcse.targets.onnxruntime.running.child import (
    Child,
    ChildError,
    CrashError,
    OutOfMemoryError,
    TimeLimitError,
)
from tensorcse.targets.onnxruntime.running.session import RejectedError, Session, Values

ADVICE = "pass real inputs with --inputs FILE.npz"


class Checker:
    """Validates the user's inputs at once, and holds one session at a time, in one child process.

    Values are compared with the runtime's rewrites off: it fuses two equal graphs differently,
    and its fused kernels round differently, in quantized models by whole steps.
    """

    def __init__(
        self,
        original: OnnxModel,
        path: Path | None,
        inputs: str | os.PathLike[str] | Mapping[str, Any] | None,
        input_shapes: Mapping[str, Sequence[int]],
        on_step: Callable[[str], object] = lambda _: None,
        *,
        large: bool = True,
        is_edited: bool = False,
    ) -> None:
        """With `is_edited`, `path` only names the original, and holds another model."""
        self._large, self._path = large, None if is_edited else path
        self._original, self._on_step = original, on_step
        self._subject = f"{path or 'the model'}:"
        signature = signature_of(original.proto)
        self._feeds = None if inputs is None else load_feeds(signature, inputs)
        self._shapes = require_shapes(signature, input_shapes)
        self._child, self._slowest = Child(), 0.0

    def run(self, optimized: OnnxModel, staged: Path | None) -> list[CheckedRun]:
        """Raises CheckError on a difference, and InputError if nothing could be compared."""
        pair = [(self._original, self._path), (optimized, staged)]
        random = seeding.is_random(self._original.proto)
        if random:
            pair = [(copy, None) for copy in seeding.seeded(self._original, optimized)]
        with ExitStack() as files:
            before, after = (files.enter_context(writing.runnable(*version)) for version in pair)
            files.enter_context(self._child)  # it ends before the files that it has open
            with naming(f"{self._subject} cannot be checked:"):
                try:
                    samples = self._samples(before)
                    if random:  # trial runs have moved the generators on
                        samples = list(self._rerun(before, samples))
                    runs = self._compare(before, after, samples)
                except RejectedError as error:
                    raise InputError(f"ONNX Runtime rejects the original: {error}") from error
                except CrashError as error:
                    raise InputError(
                        f"the original does not run: {error}; mend the model or its inputs"
                    ) from error
                except ChildError as error:
                    raise InputError(f"the original does not run: {error}") from error
                if not any(run.values_compared for run in runs):
                    raise InputError(f"its outputs were all empty or NaN; {ADVICE}")
            self._on_step("checking in a default session")
            feeds = samples[0].feeds
            fault = self._default_fault(after, feeds)
            if fault and not self._default_fault(before, feeds):
                raise self._failure(f"a default session rejects the result: {fault}")
        return runs

    def _samples(self, original: Path) -> list[Sample]:
        self._on_step("loading the original")
        self._child.hold(partial(Session, original, as_written=True))
        given = [] if self._feeds is None else [self._given_sample(self._feeds)]
        if given and not self._shapes:
            return given
        rejections, timed_out = [], False

        def attempt(feeds: Feeds) -> Values | None:
            nonlocal timed_out
            if timed_out:
                return None
            where = show_shapes(_shapes_of(feeds))
            self._on_step(printable(f"running the original at {where}"))
            try:
                return self._run_original(feeds)
            except (RejectedError, OutOfMemoryError) as error:
                rejections.append(str(error))
            except ChildError as error:
                # A model may just be slow on a large input. The samples so far will do then.
                timed_out = isinstance(error, TimeLimitError)
                if not (timed_out and search.samples):
                    raise InputError(f"on invented inputs at {where}, {error}; {ADVICE}") from error
            return None

        search = SampleSearch(self._original.proto, attempt)
        if self._shapes and not search.at(self._shapes):
            raise InputError(
                f"the original rejects invented inputs at {show_shapes(self._shapes)}; "
                f"{ADVICE} ({rejections[0]})"
            )
        if not given:
            search.spread(large=self._large)
        if not search.samples:
            raise InputError(
                f"the original rejects every invented input; {ADVICE} ({rejections[0]})"
            )
        return given + search.samples

    def _given_sample(self, feeds: Feeds) -> Sample:
        self._on_step("running the original")
        return Sample(feeds, self._run_original(feeds))

    def _run_original(self, feeds: Feeds) -> Values:
        limit = time_limits.for_original(self._original.proto, feeds)
        outputs = self._child.call(Session.run, feeds, limit=limit)
        self._slowest = max(self._slowest, self._child.seconds)
        return outputs

    def _rerun(self, model: Path, samples: list[Sample]) -> Iterator[Sample]:
        self._child.hold(partial(Session, model, as_written=True))
        limit = time_limits.for_result(self._slowest)
        for sample in samples:
            yield Sample(sample.feeds, self._child.call(Session.run, sample.feeds, limit=limit))

    def _compare(self, before: Path, after: Path, samples: list[Sample]) -> list[CheckedRun]:
        runs: list[CheckedRun] = []
        self._on_step("loading the result")
        try:
            for sample, result in zip(samples, self._rerun(after, samples), strict=True):
                compared = compare(result.outputs, sample.outputs)
                runs.append(CheckedRun(_shapes_of(sample.feeds), *compared))
                self._on_step(f"checked {len(runs)} of {len(samples)}")
        except (MismatchError, RejectedError, ChildError) as error:
            where = show_shapes(_shapes_of(samples[len(runs)].feeds))
            if isinstance(error, OutOfMemoryError):
                raise InputError(f"the result does not run at {where}: {error}") from error
            if isinstance(error, ChildError):
                raise self._failure(f"the result does not run at {where}: {error}") from error
            if isinstance(error, RejectedError):
                raise self._failure(
                    f"ONNX Runtime rejects the result at {where}: {error}"
                ) from error
            self._require_repeatable(before, samples[: len(runs) + 1])
            raise self._failure(f"{error}, at {where}") from error
        return runs

    def _require_repeatable(self, original: Path, samples: list[Sample]) -> None:
        """A difference proves nothing if the original also differs from itself."""
        try:
            for sample, again in zip(samples, self._rerun(original, samples), strict=True):
                compare(again.outputs, sample.outputs)
        except MismatchError as error:
            raise InputError(f"the original differs from one run to the next: {error}") from error

    def _default_fault(self, model: Path, feeds: Feeds) -> str | None:
        try:
            self._child.hold(partial(Session, model))
            self._child.call(Session.try_out, feeds, limit=time_limits.for_result(self._slowest))
        except (RejectedError, ChildError) as error:
            return str(error)
        return None

    def _failure(self, cause: str) -> CheckError:
        return CheckError(f"{self._subject} check failed: {cause}")


def _shapes_of(feeds: Feeds) -> Shapes:
    return {name: value.shape for name, value in feeds.items() if isinstance(value, np.ndarray)}
