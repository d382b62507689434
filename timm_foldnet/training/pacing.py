"""How long a run will take, from a few real steps."""

import time
from collections import Counter
from itertools import repeat

import torch
from accelerate import Accelerator

from timm_foldnet.training.learner import Learner
from timm_foldnet.training.options import Options
from timm_foldnet.training.plan import make_plan
from timm_foldnet.training.run import prepare_model
from timm_foldnet.training.run_folder import State

FORWARD_SHARE = 1 / 3  # of a training step, for the evaluation after each epoch


def epoch_seconds(options: Options, accelerator: Accelerator) -> float:
    """The mean over the schedule. Each image size is timed, since on a GPU small ones are not faster in proportion."""
    plan = make_plan(options, accelerator.num_processes)
    recipe, (channels, *full), device = plan.recipe, plan.preprocessing.input_size, accelerator.device
    batch, model = recipe.batch_size // accelerator.num_processes, plan.model
    prepare_model(plan, options, 10 * len(plan.train.rows), State(), accelerator)  # as for ten epochs
    learner = Learner(model, recipe, accelerator, seed=0, recomputes=False)
    targets = torch.ones(batch, model.num_classes, device=device) / model.num_classes
    step_seconds, together = 0.0, 3 if device.type == "cuda" else 1  # a GPU overlaps a step with the next one's launch
    for shape, percent in Counter(recipe.image_size((full[0], full[1]), i / 100) for i in range(100)).items():
        batches, times = repeat((torch.randn(batch, channels, *shape, device=device), targets)), []
        for _ in range(3):  # the first round compiles and fills the allocator
            started = time.perf_counter()
            [learner.step(step, 0.0, batches) for step in range(together)][-1].tolist()
            times.append((time.perf_counter() - started) / together)
        step_seconds += min(times) * percent / 100
    images = recipe.epoch_repeats * len(plan.train.rows) + FORWARD_SHARE * len(plan.monitor.rows)
    return step_seconds * images / (recipe.batch_size * recipe.grad_accum_steps)
