"""A plugin whose hook kills the process, with no chance to clean up, at the update numbered KILL_AT."""

import os
import signal

from mmengine.hooks import Hook
from mmengine.registry import HOOKS


@HOOKS.register_module()
class Killer(Hook):
    def after_train_iter(self, runner, **_):
        if str(runner.iter) == os.environ.get("KILL_AT"):
            os.kill(os.getpid(), signal.SIGKILL)
