"""A Gaussian process is fitted to noisy points by L-BFGS, and drawn with its uncertainty."""

import matplotlib.pyplot as plt

import gradloom as gl
from gradloom import linalg, optim

gl.set_default_dtype(gl.float64)
gl.seed(0)
x = gl.concat([gl.random.uniform(80, 0, 4), gl.random.uniform(80, 6, 10)])
y = gl.sin(x * 1.5) * x / 5 + gl.random.normal(len(x), std=0.2)


def kernel(logarithms, a, b):
    height, length, _ = gl.exp(logarithms)
    return height**2 * gl.exp(-(((a[:, None] - b) / length) ** 2) / 2)


def factor_of(logarithms):
    # NaN in place of an error lets the line search back away from a bad trial.
    return linalg.cholesky(kernel(logarithms, x, x) + gl.exp(2 * logarithms[2]) * gl.eye(len(x)), check=False)


def surprise(logarithms):
    factor = factor_of(logarithms)
    return y @ linalg.cholesky_solve(y, factor) / 2 + gl.log(linalg.diagonal(factor)).sum()


logarithms, slopes = gl.zeros(3), gl.jit(gl.value_and_grad(surprise))
optim.LBFGS(logarithms, max_iter=100).step(lambda: slopes(logarithms))
shares = gl.sqrt(linalg.diagonal(linalg.inv(gl.hessian(surprise)(logarithms))))
for name, value, share in zip(("height", "length", "noise"), gl.exp(logarithms), shares, strict=True):
    print(f"{name} {value.item():.3f} ± {(value * share).item():.3f}")

places, factor = gl.linspace(-1, 11, 300), factor_of(logarithms)
whitened = linalg.solve_triangular(factor, kernel(logarithms, x, places), upper=False)
mean = linalg.solve_triangular(factor, y, upper=False) @ whitened
spread = 2 * gl.sqrt(gl.exp(2 * logarithms[0]) - (whitened**2).sum(0))
plt.fill_between(
    places.numpy(), (mean - spread).numpy(), (mean + spread).numpy(), alpha=0.3, label="two deviations"
)
plt.plot(places.numpy(), mean.numpy(), label="prediction")
plt.plot(x.numpy(), y.numpy(), "k.", label="observations")
plt.legend()
plt.savefig("gaussian_process.png")
