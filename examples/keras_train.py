"""Run this, kill it whenever you like, and run it again: `python keras_train.py [URL]`."""

import sys

import keras
import numpy as np

from wdcp.integrations.keras import WdcpCheckpoint

url = sys.argv[1] if len(sys.argv) > 1 else "runs/keras-example"

keras.utils.set_random_seed(0)
x = np.random.randn(1280, 64).astype("float32")
y = np.sin(x[:, :4]).sum(axis=1)

model = keras.Sequential(
    [
        keras.layers.Dense(512, activation="gelu"),
        keras.layers.Dropout(0.1),
        keras.layers.Dense(256, activation="gelu"),
        keras.layers.Dense(1),
    ]
)
model.compile(optimizer=keras.optimizers.AdamW(), loss="mse")

checkpoint = WdcpCheckpoint(url, keep_best=("val_loss", "min", 1))
model.fit(x, y, batch_size=64, epochs=4, validation_split=0.2, callbacks=[checkpoint], verbose=2)
print(f"Stored {checkpoint.stats.ratio:.1f} times less than full checkpoints.")
