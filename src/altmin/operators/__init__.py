"""Measurement models: linear operators for one signal, and stacks with one for each signal."""

from altmin.operators.base import Diagonal, FromFunctions, Identity, Mask, Operator
from altmin.operators.bases import DCT, Wavelets, as_basis
from altmin.operators.checks import adjoint_test
from altmin.operators.dense import DenseStack, GaussianStack, MatrixStack, RaggedStack, as_stack
from altmin.operators.devices import (
    Bernoulli,
    Hadamard,
    PartialFourier,
    RandomConvolution,
    RandomDemodulator,
    RandomSamples,
)
from altmin.operators.fourier import CodedDiffraction, Fourier, MaskedFourier, octanary_masks
from altmin.operators.matrices import Matrix, as_operator
from altmin.operators.radon import Radon
from altmin.operators.rank_one import RankOne
from altmin.operators.stacks import (
    CodedDiffractionStack,
    MaskedFourierStack,
    OperatorStack,
    SampleStack,
    Stack,
)

__all__ = [
    "DCT",
    "Bernoulli",
    "CodedDiffraction",
    "CodedDiffractionStack",
    "DenseStack",
    "Diagonal",
    "Fourier",
    "FromFunctions",
    "GaussianStack",
    "Hadamard",
    "Identity",
    "Mask",
    "MaskedFourier",
    "MaskedFourierStack",
    "Matrix",
    "MatrixStack",
    "Operator",
    "OperatorStack",
    "PartialFourier",
    "Radon",
    "RaggedStack",
    "RandomConvolution",
    "RandomDemodulator",
    "RandomSamples",
    "RankOne",
    "SampleStack",
    "Stack",
    "Wavelets",
    "adjoint_test",
    "as_basis",
    "as_operator",
    "as_stack",
    "octanary_masks",
]
