"""The Gluon kernels of the banded reduction in plain torch, so that the interpreter can run the rest."""

import torch


class Plain:
    """Takes a function of one matrix for a kernel whose grid has a team for each."""

    def __init__(self, function):
        self.function = function

    def __getitem__(self, grid):
        def launch(first, *arguments, COMPLEX, **settings):
            def view(memory, *shape):
                entries = memory.view(-1)[: (b + 1) * torch.Size(shape).numel() * (1 + COMPLEX)]
                return (torch.view_as_complex(entries.view(-1, 2)) if COMPLEX else entries).view(-1, *shape)[b]

            for b in range(first, first + grid[1]):
                self.function(view, b, 32 if COMPLEX else 64, *arguments, settings)

        return launch


def reflector(x):
    """v with v'v = 2 or 0, and beta, such that (I - v v') x is beta times the last unit vector."""
    if not x[:-1].any():
        return torch.zeros_like(x), x[-1].clone()
    beta, v = -x.norm() * (x[-1].sgn() if x[-1] else 1), x.clone()
    v[-1] -= beta
    return v * (2**0.5 / v.norm()), beta


def reflect_rows(rows, v):
    rows -= (rows @ v.conj())[:, None] * v


@Plain
def reflect_panel(view, b, size, work, gram, edge, mail, status, top, order, settings):
    panel = view(work, order, order)[top : top + size, :top]
    for row in reversed(range(size)):
        end = top - size + row + 1
        v, view(edge, order)[end - 1] = reflector(panel[row, :end])
        reflect_rows(panel[:row, :end], v)
        panel[row, :end] = v
    reflectors = panel.tril(top - size)
    view(gram, size, size).copy_((reflectors @ reflectors.mH).tril(-1))


@Plain
def chase(view, b, size, work, edge, reflectors, diagonal, betas, mail, status, order, settings):
    m = view(work, order, order).tril(-1).triu(1 - size) + view(edge, order)[:-size].diag(-size)
    m = m + m.mH + view(work, order, order).diag().real.diag()
    groups = order // size
    kept = m.new_zeros(groups * (groups + 1) // 2, size, size)
    for k in range(order - 1, 0, -1):
        row, (group, sweep) = k, divmod(k - 1, size)
        for step, end in enumerate(range(k, 0, -size)):
            window = slice(max(end - size, 0), end)
            v, _ = reflector(m[row, window])
            reflect_rows(m[:, window], v)
            reflect_rows(m.T[:, window], v.conj())
            kept[group * (group + 1) // 2 + group - step, sweep, torch.arange(order)[window] % size] = v
            row = end - 1
    diagonal[b * order :][:order], view(betas, order)[:-1] = m.diag().real, m.diag(-1)
    if settings["VECTORS"]:
        view(reflectors, *kept.shape).copy_(kept)
