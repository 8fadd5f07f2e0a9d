# The public names. `__init__.py` reads this file, and so do type checkers and editors.

from .callbacks.metrics import SmoothedMetricsCallback as SmoothedMetricsCallback
from .callbacks.offset import CheckpointOffsetCallback as CheckpointOffsetCallback
from .callbacks.preview import PreviewCallback as PreviewCallback
from .checkpointing.resume import latest_checkpoint as latest_checkpoint
from .collators.bart import DataCollatorForBartDenoising as DataCollatorForBartDenoising
from .collators.causal import DataCollatorForCausalLM as DataCollatorForCausalLM
from .collators.denoising import DenoisingCollator as DenoisingCollator
from .collators.mlm import DataCollatorForWholeWordMLM as DataCollatorForWholeWordMLM
from .collators.t5 import DataCollatorForSpanCorruption as DataCollatorForSpanCorruption
from .collators.t5 import DataCollatorForUL2 as DataCollatorForUL2
from .collators.t5 import Denoiser as Denoiser
from .data.corpus.token_corpus import TokenCorpus as TokenCorpus
from .data.prepare.preparation import prepare as prepare
from .data.prepare.step import PrepareStep as PrepareStep
from .data.sampling.sample import Sample as Sample
from .data.sampling.stream import SampleStream as SampleStream
from .data.sampling.windows import MemmapDataset as MemmapDataset
from .errors import InputError as InputError
from .ime.evaluation import evaluate_typing as evaluate_typing
from .ime.input_method import InputMethod as InputMethod
from .ime.ngram_model import PinyinNgramModel as PinyinNgramModel
from .ime.session import TypingSession as TypingSession
from .loss.cross_entropy import token_mean_loss as token_mean_loss
from .metrics.meters import MetricLogger as MetricLogger
from .metrics.meters import SmoothedValue as SmoothedValue
from .pinyin.collator import DataCollatorForPinyin as DataCollatorForPinyin
from .pinyin.dataset import PinyinInputDataset as PinyinInputDataset
from .pinyin.model import PinyinInputModel as PinyinInputModel
from .pinyin.readings import pinyin_readings as pinyin_readings
from .runner.recipe import Recipe as Recipe
from .runner.settings.arguments import RecipeArguments as RecipeArguments
from .training.arguments import PretrainArguments as PretrainArguments
from .training.arguments import flag as flag
from .training.loop import ResumableLoop as ResumableLoop
from .training.trainer import PretrainTrainer as PretrainTrainer

__version__: str
