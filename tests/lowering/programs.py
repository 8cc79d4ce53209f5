"""Programs of two float matrices of one shape, with 6 columns."""

import torch
import torch.nn.functional as F

PROGRAMS = {}


def program(function):
    PROGRAMS[function.__name__] = function
    return function


@program
def pointwise(x, y):
    return torch.relu(x * y + 1).sum(-1), x.contiguous()


@program
def in_place_on_intermediate(x, y):
    z = x + y
    view = z.t()
    z.relu_().mul_(2)
    return z, view


@program
def in_place_on_input(x, y):
    x += y
    y.mul_(x)
    return x, y[1:], x + y


@program
def swap(x, y):
    old = x.clone()
    x.copy_(y)
    y.copy_(old)
    return old


@program
def slice_write(x, y):
    z = x * 2
    before = z.sum(0)
    z[:, 1:3] = 0
    z[0] += y[1]
    return before, z, z[:, 2]


@program
def slice_write_on_input(x, y):
    x[:, ::2] = y[:, :3]
    return x.t()


@program
def mask_write(x, y):
    z = x.clone()
    z[y > 0] = -1.0
    return z


@program
def write_through_views(x, y):
    z = (x * 1).t()
    z[1:4].unsqueeze(0).permute(2, 0, 1).add_(3)
    z.t().view(-1, 2, 3)[:, 1].mul_(y[:, :3])
    z.diagonal().zero_()
    return z


@program
def write_through_pieces(x, y):
    z = x + 0
    a, b = z.chunk(2, 1)
    b.sigmoid_()
    z.split([1, 5], 1)[1].neg_()
    z.unbind(1)[2].fill_(4)
    return a * b, z


@program
def write_in_another_layout(x, y):
    z = (x * 1).t()
    z.masked_fill_(y.t() > 0, 2.0)
    z.cumsum_(0)
    return z, z.t().view(-1)


@program
def write_of_a_wider_type(x, y):
    z = x.half()
    z += y
    counts = (y > 0).int()
    counts.cumsum_(1)
    return z, counts, (x * 1).lt_(y)


@program
def layout_changed_in_place(x, y):
    z = x + y
    row = z[0]
    z.t_().unsqueeze_(0)
    z += 1
    return z, row


@program
def out_argument(x, y):
    z, empty = torch.empty_like(x), torch.empty(0)
    torch.add(x, y, out=z)
    torch.mul(x, z, out=empty)
    return z, empty


@program
def literals(x, y):
    z = torch.tensor([1.0, 2, 3, 4, 5, 6])
    z += 1
    return x * z, y[:, [0, 2]]


@program
def random(x, y):
    torch.rand(3)
    z = F.dropout(x, 0.3) + torch.randn_like(y)
    return (
        z,
        torch.empty_like(x).uniform_(),
        torch.empty_like(x).normal_(),
        torch.empty_like(x).bernoulli_(),
    )


@program
def batch_norm(x, y):
    return (
        F.batch_norm(x, y[0], y[1].abs_(), training=True),
        F.batch_norm(x, y[0], y[1]),
        F.instance_norm(x[None]),
    )


@program
def foreach(x, y):
    made = torch._foreach_mul([x, y], 2.0)
    torch._foreach_add_([x, y], made, alpha=0.5)
    torch._foreach_sqrt_([made[0].abs_()])
    return made


@program
def attention(x, y):
    q, k = (t.view(1, -1, 2, 3).transpose(1, 2) for t in (x, y))
    return (
        F.scaled_dot_product_attention(q, k, k, is_causal=True).transpose(1, 2).reshape(-1, 6)
        @ y.t()
    )


@program
def images(x, y):
    image = F.conv2d(x[None, None], y[:2, :2][None, None], padding=1)
    return F.interpolate(F.max_pool2d(image, 2), scale_factor=2.0), F.layer_norm(x, (6,))


class Double(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, y, by=2):
        return x * by, y


@program
def function(x, y):
    a, b = Double.apply(x, y)
    return a + b
