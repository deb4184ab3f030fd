"""The peers on a GPU, all for the RBF kernel."""

from collections.abc import Iterator

import torch


def iterate_tiles(
    X: torch.Tensor, Y: torch.Tensor, gamma: float
) -> Iterator[tuple[slice, torch.Tensor]]:
    """Yield strips of k(X, Y), each from one matrix product and one exponential."""
    step = max(1, (2**27 if X.is_cuda else 2**22) // len(Y))
    x_norms = (X * X).sum(1, keepdim=True)
    y_norms = (Y * Y).sum(1, keepdim=True)
    padding = X.new_zeros((1, -(X.shape[1] + 2) % 8))
    A = torch.cat([2 * X, -x_norms, torch.ones_like(x_norms), padding.expand(len(X), -1)], 1)
    B = torch.cat([Y, torch.ones_like(y_norms), -y_norms, padding.expand(len(Y), -1)], 1) * gamma
    for start in range(0, len(X), step):
        yield slice(start, start + step), (A[start : start + step] @ B.T).exp_()


def multiply_chunked(
    X: torch.Tensor, Y: torch.Tensor, v: torch.Tensor, gamma: float
) -> torch.Tensor:
    """Return k(X, Y) v by plain PyTorch."""
    return torch.cat([tile @ v for _, tile in iterate_tiles(X, Y, gamma)])


def multiply_keops(X: torch.Tensor, v: torch.Tensor, gamma: float) -> torch.Tensor:
    """Return k(X, X) v by KeOps."""
    from pykeops.torch import LazyTensor

    Z = X * gamma**0.5
    return (-LazyTensor(Z[:, None]).sqdist(LazyTensor(Z[None]))).exp() @ v


def solve_ridge(X: torch.Tensor, y: torch.Tensor, gamma: float, alpha: float) -> torch.Tensor:
    """Return the dual coefficients of exact ridge, by PyTorch's Cholesky factorization."""
    K = X.new_empty((len(X), len(X)))
    for strip, tile in iterate_tiles(X, X, gamma):
        K[strip] = tile
    K.diagonal().add_(alpha)
    L = torch.linalg.cholesky(K.T)
    solve = torch.linalg.solve_triangular
    return solve(L.T, solve(L, y[:, None], upper=False), upper=True)[:, 0]


def solve_nystroem(
    X: torch.Tensor, y: torch.Tensor, n_centers: int, gamma: float, alpha: float
) -> torch.Tensor:
    """Return the coefficients of ridge on the first rows as centers, by the normal equations."""
    centers = X[:n_centers]
    H = alpha * torch.cat([tile for _, tile in iterate_tiles(centers, centers, gamma)])
    right_hand_side = X.new_zeros(n_centers)
    for strip, tile in iterate_tiles(X, centers, gamma):
        H.addmm_(tile.T, tile)
        right_hand_side += y[strip] @ tile
    H.diagonal().mul_(1 + 1e-11)
    return torch.cholesky_solve(right_hand_side[:, None], torch.linalg.cholesky(H))[:, 0]
