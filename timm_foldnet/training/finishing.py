"""What is done to a model between its last step and its final save."""

from accelerate.utils import broadcast

from timm_foldnet.inference.calibration import Calibration, calibrate, recompute_batch_norm
from timm_foldnet.inference.scoring import classify
from timm_foldnet.models.interface import TimmModel
from timm_foldnet.progress import say
from timm_foldnet.runtime.context import Runtime
from timm_foldnet.training.data import TrainingData
from timm_foldnet.training.recipes import Recipe
from timm_foldnet.training.schedule import total_steps

STEPS_TO_SETTLE = 100  # BatchNorm's running statistics move a tenth of the way in a step, and so trail a short run


def finish(
    model: TimmModel, probe: TimmModel | None, recipe: Recipe, data: TrainingData, runtime: Runtime
) -> tuple[TimmModel, Calibration | None]:
    """Recompute BatchNorm statistics, go back to the linear `probe` if that is better, and calibrate."""
    altered = recipe.mixup or recipe.cutmix or recipe.crop_scale < 1
    lagging = total_steps(recipe, len(data.subsets.train)) < STEPS_TO_SETTLE
    if recipe.precise_bn and (altered or lagging) and not recipe.head_only:
        recompute_batch_norm(model, data.train, data.preprocessing.input_size[1:], runtime)
        broadcast(list(model.buffers()))
    tuning = data.subsets.tuning
    if tuning is None or not (recipe.calibrate or probe is not None) or not (unseen := ~data.repeats(tuning)).any():
        return model, None
    loader = data.loader(tuning)
    loader = loader.over(loader.subset.where(unseen))
    if probe is not None:
        tuned, probed = (100 * classify(candidate, loader, runtime).hits.mean() for candidate in (model, probe))
        say(f"note    fine-tuning gives {tuned:.2f}% on {tuning.name} images, and the linear probe {probed:.2f}%")
        if probed > tuned:
            say("note    keeping the linear probe")
            model = probe
    return model, calibrate(model, loader, runtime) if recipe.calibrate else None
