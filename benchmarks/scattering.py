"""The scattering transform of 28 × 28 images, at two scales and eight angles.

It is that of Bruna and Mallat (arXiv:1203.1513), with the wavelets that Tramèr and Boneh use
(arXiv:2011.11660). Nothing in it is learned, and an image's features depend on that image alone.
"""

import numpy as np
from scipy import fft

_SIDE, _MARGIN, _ANGLES = 36, 4, 8


def _wavelets(scale):
    """The spectra of Morlet wavelets: a wave under an elongated Gaussian, less its mean."""
    y, x = np.meshgrid(*[fft.fftfreq(_SIDE, 1 / _SIDE)] * 2, indexing="ij")
    angles = np.pi * np.arange(_ANGLES)[:, None, None] / _ANGLES
    along, across = x * np.cos(angles) + y * np.sin(angles), y * np.cos(angles) - x * np.sin(angles)
    window = np.exp(-(along**2 + (across / 2) ** 2) / (2 * (0.8 * scale) ** 2))
    window /= window.sum((1, 2), keepdims=True)
    wave = window * np.exp(0.75j * np.pi / scale * along)
    return fft.fft2(wave - window * wave.sum((1, 2), keepdims=True)).real.astype(np.float32)


def _averaged(maps):
    """Gaussian means about 7 × 7 points of the image, for maps at any resolution."""
    places = np.arange(0, _SIDE, _SIDE // maps.shape[-1])
    centres = _MARGIN + 1.5 + 4 * np.arange(7)[:, None]
    weights = np.exp(-((places - centres) ** 2) / (2 * 1.6**2)).astype(np.float32)
    weights /= weights.sum(1, keepdims=True)
    return (weights @ maps @ weights.T).reshape(len(maps), -1, 49)


def _halved(spectra):
    """The moduli at every second pixel."""
    low, high = np.split(spectra, 2, -2)
    return np.abs(fft.ifft2(np.add(*np.split(low + high, 2, -1)))) / 4


def features(images):
    """81 maps of 7 × 7 for each image, standardised in groups of three within that image."""
    fine, coarse = _wavelets(1), _wavelets(2)
    found = np.empty((len(images), 81 * 49), np.float32)
    for start in range(0, len(images), 4):
        part = images[start : start + 4].reshape(-1, 1, 28, 28) / np.float32(255)
        part = np.pad(part, [(0, 0), (0, 0), (_MARGIN, _MARGIN), (_MARGIN, _MARGIN)], "reflect")
        spectra = fft.fft2(part)
        first = np.abs(fft.ifft2(spectra * fine))
        maps = part, first, _halved(spectra * coarse), _halved(fft.fft2(first)[:, :, None] * coarse)
        groups = np.hstack(list(map(_averaged, maps))).reshape(len(part), 27, -1)
        groups = (groups - groups.mean(2, keepdims=True)) / np.sqrt(
            groups.var(2, keepdims=True) + 1e-5
        )
        found[start : start + 4] = groups.reshape(len(part), -1)
    return found
