import pytest
import torch

from tassel_export.training.muon import Muon, orthogonalize_matrices


@pytest.mark.parametrize("shape", [(8, 72), (72, 8)])
def test_orthogonalize_matrices_approximates_polar_factor(shape):
    matrices = torch.randn(3, *shape, generator=torch.Generator().manual_seed(0))
    matrices *= torch.tensor([1e-6, 1, 1e6])[:, None, None]
    left, _, right = torch.linalg.svd(matrices, full_matrices=False)

    singular_values = left.mT @ orthogonalize_matrices(matrices) @ right.mT

    # The iteration trades accuracy for speed: it leaves singular values between 0.68 and 1.2.
    torch.testing.assert_close(singular_values, torch.eye(8).expand(3, 8, 8), rtol=0.33, atol=1e-4)


def test_orthogonalize_matrices_keeps_zero_matrix():
    assert not orthogonalize_matrices(torch.zeros(1, 4, 9)).any()


def test_step_matches_torch_muon_on_flattened_kernels():
    generator = torch.Generator().manual_seed(0)
    shapes = [(8, 4, 3, 3), (16, 4, 1, 1), (8, 4, 3, 3)]
    kernels = [
        torch.randn(shape, generator=generator).to(memory_format=torch.channels_last)
        for shape in shapes
    ]
    matrices = [kernel.flatten(1).clone() for kernel in kernels]
    optimizer = Muon(kernels, weight_decay=0.5)
    for group in optimizer.param_groups:
        group["lr"] = 0.1
    reference = torch.optim.Muon(matrices, 0.1, weight_decay=0.5, adjust_lr_fn="match_rms_adamw")

    for _ in range(3):
        for kernel, matrix in zip(kernels, matrices, strict=True):
            kernel.grad = torch.randn(kernel.shape, generator=generator)
            matrix.grad = kernel.grad.flatten(1).clone()
        optimizer.step()
        reference.step()

    # Each step moves a weight by about 0.02, and the reference computes it in bfloat16.
    for kernel, matrix in zip(kernels, matrices, strict=True):
        torch.testing.assert_close(kernel.flatten(1), matrix, rtol=0, atol=0.004)
