"""Every kind of derivative is the plain model's, after `optimize`, `set_grad_checkpointing`, or both."""

import copy

import pytest
import torch
import torch.nn.functional as F
from support import distance, unsettle
from timm.optim import create_optimizer_v2
from torch.autograd import forward_ad
from torch.func import functional_call

from timm_foldnet import FoldNet, optimize


def flat(tensors):
    return torch.cat([tensor.flatten() for tensor in tensors])


def loss_of(logits):
    return F.cross_entropy(logits, torch.arange(len(logits)))


def hessian_vector_product(model, images):
    parameters = list(model.parameters())
    grads = torch.autograd.grad(loss_of(model(images)), parameters, create_graph=True)
    return flat(torch.autograd.grad(grads, parameters, [torch.randn_like(p) for p in parameters]))


def gradient_penalty(model, images):
    loss = loss_of(model(images.requires_grad_()))
    (grad,) = torch.autograd.grad(loss, images, create_graph=True)
    (loss + 100 * grad.square().sum()).backward()
    return flat(p.grad for p in model.parameters())


def adahessian(model, images):
    optimizer = create_optimizer_v2(model, "adahessian", lr=0.1)
    loss_of(model(images)).backward(create_graph=True)
    optimizer.step()
    return flat(p.hess for p in model.parameters())


def jvp_by_double_backward(model, images):
    return torch.autograd.functional.jvp(model, images, torch.randn_like(images))[1]


def forward_mode(model, images):
    with forward_ad.dual_level():
        return forward_ad.unpack_dual(model(forward_ad.make_dual(images, torch.randn_like(images)))).tangent


def batched_jacobian(model, images):
    return torch.autograd.functional.jacobian(model.eval(), images[:1], vectorize=True)


def per_sample_gradients(model, images):
    def loss(parameters, image):
        return loss_of(functional_call(model.eval(), parameters, image[None]))

    return flat(torch.func.vmap(torch.func.grad(loss), (None, 0))(dict(model.named_parameters()), images).values())


def meta_learning(model, images):
    """Two inner steps, so that a gradient of a gradient is taken after `functional_call` has returned."""
    parameters = dict(model.named_parameters())
    for _ in range(2):
        loss = loss_of(functional_call(model, parameters, images))
        grads = torch.autograd.grad(loss, list(parameters.values()), create_graph=True)
        parameters = {name: p - 0.05 * grad for (name, p), grad in zip(parameters.items(), grads, strict=True)}
    loss_of(functional_call(model, parameters, -images)).backward()
    return flat(p.grad for p in model.parameters())


def mode_changed_before_backward(model, images):
    loss = loss_of(model(images))
    model.train(not model.training)
    loss.backward()
    return flat(p.grad for p in model.parameters())


def hooked_parameter(model, images):
    model.blocks[1].pointwise.weight.register_hook(lambda grad: 10 * grad)
    return gradient_penalty(model, images)


def loss_on_hooked_activations(model, images):
    seen = []
    for module in (model.stem.act, model.blocks[1], model.blocks[2].norm2):
        module.register_forward_hook(lambda _, __, out: seen.append(out))
    (loss_of(model(images)) + sum(activation.square().mean() for activation in seen)).backward()
    return flat(p.grad for p in model.parameters())


def generated_weight(model, images):
    conv, code = model.blocks[1].pointwise, torch.ones(8, 1, 1, requires_grad=True)
    weight = conv.weight.detach()
    del conv.weight
    conv.weight = weight * code
    return torch.autograd.grad(loss_of(model(images)), code)[0]


def zero_gradient(model, images):
    first, last = model.forward_intermediates(images, [0, 3], intermediates_only=True)
    (last.square().sum() + first.sgn().sum()).backward()  # sgn's gradient is a tensor with no memory
    return flat(p.grad for p in [*model.stem.parameters(), *model.blocks[3].parameters()])


@pytest.mark.filterwarnings("ignore:Using backward.. with create_graph", "ignore:There is a performance drop")
@pytest.mark.parametrize("fold", [1, 3])
@pytest.mark.parametrize(("fast", "checkpointing"), [(True, False), (False, True), (True, True)])
@pytest.mark.parametrize(
    "derivative",
    [
        hessian_vector_product,
        gradient_penalty,
        adahessian,
        jvp_by_double_backward,
        forward_mode,
        batched_jacobian,
        per_sample_gradients,
        meta_learning,
        mode_changed_before_backward,
        hooked_parameter,
        loss_on_hooked_activations,
        generated_weight,
        zero_gradient,
    ],
)
def test_it_is_the_plain_models(derivative, fast, checkpointing, fold):
    torch.manual_seed(0)
    plain, images = unsettle(FoldNet(fold, 8, 4, num_classes=5, drop_path_rate=0.2)), torch.randn(4, 3, 8, 8)
    model = optimize(copy.deepcopy(plain)) if fast else copy.deepcopy(plain)
    model.set_grad_checkpointing(checkpointing)
    results = []
    for each in (model, plain):
        torch.manual_seed(1)
        results.append(derivative(each, images.clone()))
    assert distance(*results) < (1e-2 if checkpointing else 1e-4)  # reversible streams are rounded
    assert distance(flat(b.float() for b in model.buffers()), flat(b.float() for b in plain.buffers())) < 1e-3
