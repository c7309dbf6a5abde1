"""Request scheduling, KV cache management and model execution.

Engine -> EngineCore.step -> Scheduler.schedule_batch -> ModelRunner.execute_batch -> Request.process_outputs
"""

from edgeinfer.engine.engine import Engine
from edgeinfer.engine.runtime import Runtime

__all__ = ["Engine", "Runtime"]
