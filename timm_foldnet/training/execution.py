"""How a model runs in training: on the fast path or not, in which precision, and with checkpointing if needed."""

from timm_foldnet.errors import FoldNetError, brief
from timm_foldnet.models.foldnet import FoldNet
from timm_foldnet.models.interface import TimmModel
from timm_foldnet.models.parts import BUILT_IN_BLOCKS
from timm_foldnet.run_folder.checkpoint import State
from timm_foldnet.runtime.context import Runtime
from timm_foldnet.training.memory import batch_fits
from timm_foldnet.training.settings import Settings


def choose_execution(
    model: TimmModel, settings: Settings, steps: int, checkpointing: bool | None, state: State, runtime: Runtime
) -> tuple[Runtime, list[str]]:
    """Set the model up for this many steps. `checkpointing` is what the user asked.

    Returns the runtime to train with, and the other choices in words.
    """
    recipe, size, notes = settings.recipe, settings.preprocessing.input_size, []
    images = steps * recipe.batch_size * recipe.grad_accum_steps or settings.train_images
    # This comes before the estimate of memory, since the fast path needs less.
    if runtime.speed_up(model, size, images, training=bool(steps)):
        notes.append("fast path (its first use compiles for up to half a minute)")
    if not recipe.head_only:
        runtime = runtime.for_training(model)
    try:
        fits = batch_fits(model, size, recipe.batch_size // runtime.processes, runtime) if steps else True
    except (RuntimeError, ValueError, AssertionError) as error:
        own_block = isinstance(model, FoldNet) and model.block not in BUILT_IN_BLOCKS
        advice = f"Check the block {model.block}" if own_block else "Set --img-size"
        cause = f"{settings.model} cannot take {size[1]}x{size[2]} images ({brief(error)})"
        raise FoldNetError(f"{cause}. {advice}") from error
    tight = not runtime.gather(int(fits)).all()
    state.grad_checkpointing = (state.grad_checkpointing or tight) if checkpointing is None else checkpointing
    if state.grad_checkpointing:
        try:
            model.set_grad_checkpointing()
        except (AssertionError, AttributeError) as error:
            raise FoldNetError(
                f"{settings.model} has no gradient checkpointing. Lower --batch-size and raise --grad-accum-steps"
            ) from error
        notes.append("gradient checkpointing" + ("" if checkpointing else " (the batch would not fit without it)"))
    return runtime, notes
