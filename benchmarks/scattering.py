"""Fixed wavelet features of an image, after Tramèr and Boneh (arXiv:2011.11660).

They are a function of one image alone, with no learned or measured constant, so they cost no
privacy and use no other data.
"""

import jax
import jax.numpy as jnp
import numpy as np

SIDE, ANGLES = 32, 8


def _bump(width, centre=0.0, angle=0.0, slant=1.0):
    """A Gaussian in the frequency plane."""
    u, v = np.meshgrid(*[2 * np.pi * np.fft.fftfreq(SIDE)] * 2)
    along, across = u * np.cos(angle) + v * np.sin(angle), v * np.cos(angle) - u * np.sin(angle)
    return np.exp(-(width**2) * ((along - centre) ** 2 + (across / slant) ** 2) / 2)


def _morlets(scale):
    filters = []
    for angle in np.arange(ANGLES) * np.pi / ANGLES:
        wave, flat = (_bump(0.8 * scale, f, angle, 0.5) for f in (0.75 * np.pi / scale, 0))
        filters.append(wave - wave[0, 0] * flat)
    return np.float32(filters)


def _moduli(maps, filters):
    return jnp.abs(jnp.fft.ifft2(jnp.fft.fft2(maps)[..., None, :, :] * filters))


def _pooled(maps):
    """Gaussian averages on a 7 × 7 grid."""
    points = (np.arange(maps.shape[-1]) + 0.5) * SIDE / maps.shape[-1]
    window = np.exp(-(((points - np.arange(4, 29, 4)[:, None]) / 2) ** 2) / 2)
    window = np.float32(window / window.sum(1, keepdims=True))
    return (window @ maps @ window.T).reshape(-1, 49)


def _scatter(image):
    image = jnp.pad(image[..., 0] / 255, 2)
    fine, coarse = _moduli(image, _morlets(1)), _moduli(image, _morlets(2))
    second = _moduli(fine[::2], _morlets(2)[::2])
    channels = jnp.concatenate([_pooled(maps) for maps in (image, fine, coarse, second)])
    channels = jnp.sqrt(channels)
    centred = channels - channels.mean(1, keepdims=True)
    return (centred / (centred.std(1, keepdims=True) + 1e-3)).ravel()


def features(images):
    """1,617 numbers for each image: 33 channels on a 7 × 7 grid, each standardised by itself."""
    return np.asarray(jax.jit(lambda x: jax.lax.map(_scatter, x, batch_size=20))(images))
