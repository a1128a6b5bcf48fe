"""The rates of a predator and its prey are fitted to noisy counts, through an unchanged solver of Diffrax."""

import diffrax
import jax
import jax.numpy as jnp
import matplotlib.pyplot as plt
import numpy as np

import gradloom as gl

jax.config.update("jax_enable_x64", True)
gl.set_default_dtype(gl.float64)
TIMES = np.linspace(0, 10, 100)


def growth(t, y, rates):
    prey, predators = y
    return jnp.stack([prey * (rates[0] - rates[1] * predators), predators * (rates[2] * prey - rates[3])])


@gl.from_jax  # the one changed line
def populations(rates):
    options = {"saveat": diffrax.SaveAt(ts=TIMES), "stepsize_controller": diffrax.PIDController(1e-6, 1e-8)}
    term, start = diffrax.ODETerm(growth), jnp.array([2.0, 1.0])
    return diffrax.diffeqsolve(term, diffrax.Tsit5(), 0, TIMES[-1], 0.1, start, rates, **options).ys


gl.seed(0)
simulate = gl.jit(populations)
counts = simulate(gl.asarray([1.5, 1.0, 1.0, 3.0])) * gl.exp(gl.random.normal((len(TIMES), 2), std=0.1))
slopes = gl.jit(gl.value_and_grad(lambda x: (gl.log(populations(gl.exp(x)) / counts) ** 2).mean()))

logarithms = gl.log(gl.asarray([1.3, 1.2, 0.9, 3.3]))
loss = gl.optim.LBFGS(logarithms, lr=0.1, max_iter=200).step(lambda: slopes(logarithms))
print("rates", *(f"{rate:.2f}" for rate in gl.exp(logarithms).tolist()), f"with errors of {loss**0.5:.1%}")

for name, seen, fitted in zip(("prey", "predators"), counts.T, simulate(gl.exp(logarithms)).T, strict=True):
    (line,) = plt.plot(TIMES, fitted.numpy(), label=name)
    plt.plot(TIMES, seen.numpy(), ".", color=line.get_color())
plt.xlabel("time")
plt.legend()
plt.savefig("diffrax_fit.png")
