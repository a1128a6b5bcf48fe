"""A ray-traced network learns the top halves of digits, then gets the rest as inputs, and more neurons."""

import gradloom as gl
from gradloom import nn, optim, spatial

HALF, WHOLE = 392, 784
(images, labels), (held_out, answers) = gl.datasets.load_mnist()
images, held_out = images.reshape(-1, WHOLE), held_out.reshape(-1, WHOLE)


def train(title, network, optimizer, epochs):
    seen = slice(network.inputs)
    history = gl.fit(
        network,
        nn.cross_entropy,
        optimizer,
        (images[:, seen], labels),
        validation=(held_out[:, seen], answers),
        epochs=epochs,
        batch_size=64,
        metrics=[gl.accuracy],
        progress=False,
    )
    print(f"{title:<14}", *(f"{score:.1%}" for score in history["val_accuracy"]))


gl.seed(0)
print("held-out accuracy after each epoch")
network = spatial.Network(HALF, 10, cells=1500)
optimizer = optim.Adam(network, lr=0.003)
train("top halves", network, optimizer, epochs=6)

network.resize(inputs=WHOLE)
network.grow(500)
train("transferred", network, optimizer, epochs=3)  # the same optimiser carries on

fresh = spatial.Network(WHOLE, 10, cells=2000)
train("from scratch", fresh, optim.Adam(fresh, lr=0.003), epochs=3)
