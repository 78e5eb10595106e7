"""The bytes of TensorBoard's event files. PyTorch's own writer would load torch into the driver."""

import io
import time
from typing import Any


def _record(**fields: Any) -> bytes:
    from tensorboard.compat.proto.event_pb2 import Event
    from tensorboard.summary.writer.record_writer import RecordWriter

    event = Event(wall_time=time.time(), **fields)
    RecordWriter(content := io.BytesIO()).write(event.SerializeToString())
    return content.getvalue()


def opening(step: int) -> bytes:
    """It makes TensorBoard forget what earlier files say of this step and later ones."""
    version = _record(file_version="brain.Event:2")
    return version + _record(step=step, session_log={"status": "START"})


def scalars(record: dict[str, Any]) -> bytes:
    numbers = {k: v for k, v in record.items() if isinstance(v, int | float) and k != "step"}
    values = [{"tag": name, "simple_value": value} for name, value in numbers.items()]
    return _record(step=record["step"], summary={"value": values})
