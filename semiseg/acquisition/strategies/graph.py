"""REVIVAL's nearest-neighbour graph, and the network that spreads labels over it."""

import math
import warnings

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.autograd.function import FunctionCtx

from semiseg.acquisition.clustering import kmeans_plus_plus, lloyd, rows_per_chunk

EXACT_NODES = 30_000
NODES_PER_CELL = 1000
CELLS_PER_NODE = 8


def nearest_neighbours(vectors: Tensor, k: int, generator: torch.Generator) -> tuple[Tensor, Tensor]:
    """Return the cosines and indices [n, k] of each unit vector's neighbours, approximate if n is large."""
    cosines = vectors.new_zeros(len(vectors), k)
    neighbours = torch.zeros(len(vectors), k, dtype=torch.long)
    for members, candidates in _search_cells(vectors, generator):
        others = vectors[candidates]
        found = min(k, len(candidates) - 1)
        for rows in members.split(rows_per_chunk(len(candidates))):
            table = vectors[rows] @ others.T
            table[torch.arange(len(rows)), torch.searchsorted(candidates, rows)] = -math.inf
            best = table.topk(found)
            cosines[rows, :found], neighbours[rows, :found] = best.values, candidates[best.indices]
    return cosines, neighbours


def _search_cells(vectors: Tensor, generator: torch.Generator) -> list[tuple[Tensor, Tensor]]:
    """Return groups of nodes, each with the ascending nodes among which its neighbours are sought.

    A large graph is cut into k-means cells, and a node is a candidate in the few cells nearest to it.
    """
    nodes = torch.arange(len(vectors))
    if len(vectors) <= EXACT_NODES:
        return [(nodes, nodes)]
    cells = len(vectors) // NODES_PER_CELL
    uncovered = torch.full((len(vectors),), math.inf, dtype=vectors.dtype)
    centres = lloyd(vectors, kmeans_plus_plus(vectors, uncovered, cells, generator), steps=5)
    distances = (torch.cdist(chunk, centres) for chunk in vectors.split(rows_per_chunk(cells)))
    near_cells = torch.cat(
        [each.topk(min(CELLS_PER_NODE, cells), largest=False).indices for each in distances]
    )
    own_cell = near_cells[:, 0]
    return [(nodes[own_cell == cell], nodes[(near_cells == cell).any(1)]) for cell in own_cell.unique()]


def normalised_adjacency(cosines: Tensor, neighbours: Tensor) -> Tensor:
    """Return the sparse `D^-1/2 (A + I) D^-1/2`, where A = max(S, S^T) of the positive cosines S."""
    size, k = neighbours.shape
    nodes = torch.arange(size)
    source, target, weights = nodes.repeat_interleave(k), neighbours.flatten(), cosines.flatten()
    keys = torch.cat([source * size + target, target * size + source, nodes * size + nodes])
    weights = torch.cat([weights, weights, weights.new_ones(size)])
    keys, edge = keys.unique(return_inverse=True)
    # Starting from zeros also clips the negative cosines.
    weights = weights.new_zeros(len(keys)).scatter_reduce_(0, edge, weights, "amax")
    rows, columns = keys // size, keys % size
    scale = rows.bincount(weights).rsqrt()
    return _sparse(rows, columns, weights * scale[rows] * scale[columns], (size, size))


def _sparse(rows: Tensor, columns: Tensor, values: Tensor, shape: tuple[int, int]) -> Tensor:
    indices = torch.stack([rows, columns])
    return torch.sparse_coo_tensor(indices, values, shape, check_invariants=False).coalesce()


class Propagation:
    """Multiplies by a fixed sparse matrix. Its transpose is kept, or each backward pass would rebuild it."""

    def __init__(self, matrix: Tensor) -> None:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Sparse CSR tensor support is in beta")
            self.matrix, self.transpose = matrix.to_sparse_csr(), matrix.t().to_sparse_csr()

    def __call__(self, values: Tensor) -> Tensor:
        """Multiply the matrix [m, n] by values [n, D]."""
        return _SparseProduct.apply(values, self)


class _SparseProduct(torch.autograd.Function):
    @staticmethod
    def forward(ctx: FunctionCtx, values: Tensor, propagation: Propagation) -> Tensor:
        ctx.save_for_backward(propagation.transpose)
        return propagation.matrix @ values

    @staticmethod
    def backward(ctx: FunctionCtx, gradient: Tensor) -> tuple[Tensor, None]:  # type: ignore[override]
        (transpose,) = ctx.saved_tensors  # type: ignore[attr-defined]
        return transpose @ gradient, None


class GraphNetwork:
    """Two graph convolutions, `A relu(A R W0) W1`, from node vectors R [n, D] to logits [n, C]."""

    def __init__(
        self, adjacency: Tensor, width: int, hidden: int, classes: int, generator: torch.Generator
    ) -> None:
        self.adjacency = adjacency
        self.propagate = Propagation(adjacency)
        self.first = torch.empty(width, hidden, dtype=adjacency.dtype)
        self.second = torch.empty(hidden, classes, dtype=adjacency.dtype)
        for weights in (self.first, self.second):
            nn.init.xavier_uniform_(weights, generator=generator)

    def __call__(self, vectors: Tensor) -> Tensor:
        """Return each node's logits."""
        return self.propagate(self.propagate(vectors @ self.first).relu_() @ self.second)

    def fit(
        self, vectors: Tensor, nodes: Tensor, targets: Tensor, *, steps: int, lr: float, weight_decay: float
    ) -> None:
        """Minimise the cross-entropy of `nodes` [m] against soft `targets` [m, C]."""
        # Only the labelled nodes' neighbours reach the loss, and the first propagation never changes.
        edges = self.adjacency.index_select(0, nodes).coalesce()
        rows, columns = edges.indices()
        reached, columns = columns.unique(return_inverse=True)
        to_labelled = Propagation(_sparse(rows, columns, edges.values(), (len(nodes), len(reached))))
        smoothed = self.propagate(vectors)[reached].split(8192)

        weights = [self.first.requires_grad_(), self.second.requires_grad_()]
        optimiser = torch.optim.Adam(weights, lr=lr, weight_decay=weight_decay)
        for _ in range(steps):
            votes = torch.cat([(chunk @ self.first).relu_() @ self.second for chunk in smoothed])
            optimiser.zero_grad()
            F.cross_entropy(to_labelled(votes), targets).backward()
            optimiser.step()
        self.first, self.second = self.first.detach(), self.second.detach()
