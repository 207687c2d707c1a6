"""Cross entropy by PyTorch in float64, on the same rounded logits."""

import torch
import torch.nn.functional as F

UNIT = 2.0**-24  # One FP32 rounding.


class Reference:
    """The exact loss and gradient, and how far FP32 arithmetic may stray from them."""

    def __init__(self, logits, target, grad_loss, label_smoothing=0.0, reduce_loss=False, ignore_idx=-100):
        classes = logits.shape[-1]
        x = logits.detach().cpu().double().reshape(-1, classes).requires_grad_()
        target = target.cpu().long().reshape(-1)
        smoothing = torch.tensor(label_smoothing, dtype=torch.float32).item()
        counted = target != ignore_idx
        share = 1 / max(counted.sum().item(), 1) if reduce_loss else 1
        weight = (grad_loss.cpu().double().reshape(-1) * share * counted)[:, None]
        loss = F.cross_entropy(x, target, reduction="none", ignore_index=ignore_idx, label_smoothing=smoothing)
        (grad,) = torch.autograd.grad(loss, x, weight[:, 0])
        x, loss = x.detach(), loss.detach()

        # exp(d) inherits three roundings of d and adds a few units. No term passes through more additions
        # than `chain` allows for: 64 in a CPU lane, or one for each of a CUDA thread's loads, then a tree.
        chain = (80 + classes / 256) * UNIT
        softmax = x.softmax(-1)
        top = x.amax(-1, keepdim=True)
        exp_error = (3 * (top - x).clamp(max=200) + 8) * UNIT
        sum_error = (softmax * exp_error).sum(-1) + chain
        loss_bound = sum_error + 6 * UNIT * loss
        if smoothing:
            loss_bound += smoothing * chain * x.abs().mean(-1)
        label = smoothing / classes + F.one_hot(target * counted, classes)
        error = softmax * (exp_error + sum_error[:, None]) + 6 * UNIT * (softmax + label) + 2.0**-124
        info = torch.finfo(logits.dtype)
        grad_bound = weight.abs() * error * (1 + info.eps) + info.eps / 2 * (grad.abs() + info.smallest_normal)

        self.grad, self.grad_bound = grad.view(logits.shape), grad_bound.view(logits.shape)
        self.loss, self.loss_bound = loss.view(logits.shape[:-1]), (loss_bound * counted).view(logits.shape[:-1])
        if reduce_loss:
            self.loss = self.loss.sum() * share
            self.loss_bound = self.loss_bound.sum() * share + 40 * UNIT * self.loss
