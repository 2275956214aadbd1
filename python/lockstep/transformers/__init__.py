"""Hugging Face's Trainer, with recovery in place and a job that can be resized.

from lockstep.transformers import Trainer    # in place of transformers.Trainer

class ElasticSFTTrainer(Trainer, trl.SFTTrainer):    # for a subclass
    pass
"""

# To Transformers and Accelerate, each trainer is a single process. A `lockstep.Run` does all that
# is distributed. Start reading at `_trainer`, which hands the work to these:
#
#   _process      hides torchrun's variables, picks the device, and makes the leader rank 0
#   _arguments    refuses what cannot work, and works out the batch size and the fingerprint
#   _start        notices a checkpoint that began from another model than the script does
#   _data         turns Trainer's DataLoader into a data set and an order
#   _loop         runs the epochs and steps, and calls the callbacks
#   _loss         computes one micro-batch
#   _evaluation   shares an evaluation among the trainers
#   _progress     presents Trainer's state and its callbacks' as a part of the job's state
#   _saving       writes the folders in output_dir, and keeps the best model
#   _reporting    moves the progress bar and the experiment trackers to each new leader

from .. import _extras
from . import _process
from ._trainer import Trainer

__all__ = ["Trainer"]

_extras.warn_if_untested("transformers")
_process.hide_torchrun_variables()
_process.warn_of_barriers()
