"""Runs queries off the UI thread. For each widget that asks, the latest question wins."""

import threading
from collections.abc import Callable
from typing import Any, Protocol

Question = tuple[Any, ...]
"""A function and then its arguments. Equal questions have equal answers."""


class Asker(Protocol):
    def question(self) -> Question | None:
        """What this widget needs to know now."""

    def accept(self, answer: Any) -> None:
        """Take the answer to the last question."""


Answers = list[tuple[Asker, Question, Any]]
"""An answer may be the exception that its question raised."""


class Queries:
    def __init__(self, deliver: Callable[[Answers], object]) -> None:
        self._deliver = deliver
        self._asked: dict[Asker, Question] = {}
        self._unanswered: set[Asker] = set()
        self._waiting: dict[Asker, Question] = {}
        self._lock = threading.Lock()
        self._running = False

    def pending(self, asker: Asker | None = None) -> bool:
        return bool(self._unanswered) if asker is None else asker in self._unanswered

    def ask(self, askers: list[Asker]) -> None:
        """Queue the questions that have changed."""
        with self._lock:
            for asker in askers:
                question = asker.question()
                if question is not None and question != self._asked.get(asker):
                    self._asked[asker] = self._waiting[asker] = question
                    self._unanswered.add(asker)
            if self._waiting and not self._running:
                self._running = True
                # A daemon, so that quitting never waits for a query.
                threading.Thread(target=self._work, daemon=True).start()

    def answer_now(self, askers: list[Asker]) -> Answers:
        """On the calling thread."""
        asked = {asker: question for asker in askers if (question := asker.question()) is not None}
        self._asked |= asked
        return [(asker, question, _answer(question)) for asker, question in asked.items()]

    def settle(self, asker: Asker, question: Question) -> bool:
        """Whether an answer is still wanted; if so, it now counts as received."""
        if self._asked.get(asker) is not question:
            return False
        self._unanswered.discard(asker)
        return True

    def _work(self) -> None:
        while True:
            with self._lock:
                batch, self._waiting = self._waiting, {}
                if not batch:
                    self._running = False
                    return
            answers: Answers = []
            for asker, question in batch.items():
                if self._asked.get(asker) is question:
                    answers.append((asker, question, _answer(question)))
            self._deliver(answers)


def _answer(question: Question) -> Any:
    function, *arguments = question
    try:
        return function(*arguments)
    except Exception as error:  # handed to the UI thread, which shows it or raises it
        return error
