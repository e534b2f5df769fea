"""An accepted association's two threads wake when there is work.

pynetdicom has each sleep a millisecond whenever it finds none, which is a quarter of the time that a slice takes.
"""

import queue
import select
import threading
import time
from contextlib import suppress
from typing import Any

from pynetdicom import evt
from pynetdicom.dimse_messages import C_STORE_RQ

LISTENING_SECONDS, ANSWERING_SECONDS = 0.001, 0.01  # after which each looks at its other duties


def _wake_on_work(event: evt.Event) -> None:
    provider, messages, answered = event.assoc.dul, event.assoc.dimse, threading.Event()
    link: Any = provider.socket
    look, send = provider._is_transport_event, provider.send_pdu
    answered.set()

    def look_patiently() -> bool:
        if provider.event_queue.empty() and provider.to_provider_queue.empty() and not link.ready:
            if not answered.is_set():
                answered.wait(ANSWERING_SECONDS)
            else:
                try:
                    select.select([link.socket], [], [], LISTENING_SECONDS)
                except (OSError, TypeError, ValueError):  # it is closed
                    time.sleep(LISTENING_SECONDS)
        return look()

    def await_answer(received: evt.Event) -> None:
        if isinstance(received.message, C_STORE_RQ):
            answered.clear()

    def send_and_wake(primitive: Any) -> None:
        send(primitive)
        answered.set()

    def next_message(block: bool = False) -> Any:
        with suppress(queue.Empty):
            return messages.msg_queue.get(timeout=messages.dimse_timeout if block else ANSWERING_SECONDS)
        return None, None

    event.assoc.bind(evt.EVT_DIMSE_RECV, await_answer)
    messages.get_msg = next_message  # type: ignore[method-assign]
    provider.send_pdu, provider._is_transport_event = send_and_wake, look_patiently  # type: ignore[method-assign]
    provider._run_loop_delay = 0


WAKING = (evt.EVT_ESTABLISHED, _wake_on_work)
