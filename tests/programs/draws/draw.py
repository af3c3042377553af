"""For each line of input, prints a draw from each of the generators that the arguments name."""

import ctypes
import sys
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor


def drawn(fill: Callable[[object], object]) -> str:
    buffer = ctypes.create_string_buffer(12)
    fill(buffer)
    assert any(buffer.raw)
    return buffer.raw.hex()


def client_random() -> str:
    import ssl

    sent = ssl.MemoryBIO()
    try:
        ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT).wrap_bio(ssl.MemoryBIO(), sent, server_hostname="a").do_handshake()
    except ssl.SSLWantReadError:
        pass
    return sent.read()[11:43].hex()


def draws(name: str) -> list[str]:
    if name == "ssl":
        return [client_random()]
    if name == "cryptography":
        from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey

        return [Ed25519PrivateKey.generate().private_bytes_raw().hex()]
    library = ctypes.CDLL(name)
    if "libcrypto" in name:
        return [drawn(lambda to: library.RAND_bytes(to, 12)), drawn(lambda to: library.RAND_priv_bytes(to, 12))]
    if "gnutls" in name:
        return [drawn(lambda to, level=level: library.gnutls_rnd(level, to, 12)) for level in range(3)]
    if "nss" in name:
        assert library.NSS_NoDB_Init(None) == 0
        return [drawn(lambda to: library.PK11_GenerateRandom(to, 12))]
    if "gcrypt" in name:
        library.gcry_check_version(None)
        return [drawn(lambda to: library.gcry_randomize(to, 12, 1))]
    return [drawn(lambda to: library.arc4random_buf(to, 12))]


other = ThreadPoolExecutor(1)
for _ in sys.stdin:
    print(*(each for name in sys.argv[1:] for each in draws(name) + other.submit(draws, name).result()), flush=True)
