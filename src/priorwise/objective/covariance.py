"""Covariance matrices, in the forms that the families hold them."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor


class CovarianceOperator(ABC):
    """A covariance matrix, by what a Gaussian's KL needs of it. It need never be formed."""

    @abstractmethod
    def to(self, like: Tensor) -> Self:
        """The same matrix in the dtype and on the device of `like`."""

    @abstractmethod
    def variances(self) -> Tensor:
        """The diagonal."""

    @abstractmethod
    def among(self, places: Tensor) -> Tensor:
        """The rows and columns at these indices, as a dense matrix."""

    @abstractmethod
    def log_det(self) -> Tensor:
        """The logarithm of the determinant."""

    @abstractmethod
    def mahalanobis(self, columns: Tensor) -> Tensor:
        """The sum of x.T @ self^-1 @ x over the columns x."""

    @abstractmethod
    def precisions(self) -> Tensor:
        """The diagonal of the inverse."""


@dataclass(frozen=True)
class Covariance(CovarianceOperator):
    """The matrix diag(diagonal) + factor @ factor.T."""

    diagonal: Tensor
    factor: Tensor

    def dense(self) -> Tensor:
        return torch.diag(self.diagonal) + self.factor @ self.factor.T

    def to(self, like: Tensor) -> Self:
        return type(self)(self.diagonal.to(like), self.factor.to(like))

    def variances(self) -> Tensor:
        return self.diagonal + self.factor.square().sum(1)

    def among(self, places: Tensor) -> Tensor:
        return type(self)(self.diagonal[places], self.factor[places]).dense()


class Cholesky(Covariance):
    """A full covariance, whose `factor` is lower triangular and whose `diagonal` is 0."""

    @classmethod
    def of(cls, lower: Tensor) -> "Cholesky":
        return cls(lower.new_zeros(len(lower)), lower)

    def log_det(self) -> Tensor:
        return 2 * self.factor.diagonal().log().sum()

    def _whiten(self, columns: Tensor) -> Tensor:
        return torch.linalg.solve_triangular(self.factor, columns, upper=False)

    def mahalanobis(self, columns: Tensor) -> Tensor:
        return self._whiten(columns).square().sum()

    def precisions(self) -> Tensor:
        return self._whiten(torch.diag(self.diagonal + 1)).square().sum(0)


class DiagonalPlusLowRank(Covariance):
    """A covariance whose `factor` has few columns, or none.

    By Woodbury's identity, each operation costs time linear in the number of weights.
    """

    def _capacitance(self) -> Tensor:
        inner = self.factor.T @ (self.factor / self.diagonal[:, None])
        return torch.linalg.cholesky(inner + torch.diag(inner.new_ones(len(inner))))

    def _correction(self) -> Tensor:
        """The inverse is diag(1 / diagonal) less this matrix's transpose times itself."""
        scaled = self.factor.T / self.diagonal
        return torch.linalg.solve_triangular(self._capacitance(), scaled, upper=False)

    def log_det(self) -> Tensor:
        return self.diagonal.log().sum() + 2 * self._capacitance().diagonal().log().sum()

    def mahalanobis(self, columns: Tensor) -> Tensor:
        diagonal_part = (columns.square() / self.diagonal[:, None]).sum()
        return diagonal_part - (self._correction() @ columns).square().sum()

    def precisions(self) -> Tensor:
        return 1 / self.diagonal - self._correction().square().sum(0)
