"""A member's signed word on which edits it has."""

from cryptography.exceptions import InvalidSignature
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PublicKey

from mobistream.discovery.messages import Receipt
from mobistream.fleet.storage import StoredRoster
from mobistream.identity import Identity
from mobistream.ids import key_of


def sign_receipt(roster: StoredRoster, identity: Identity) -> Receipt:
    digest, saved = roster.edit_digest, roster.is_saved
    return Receipt(digest, saved, identity.private_key.sign(_text(roster.fleet, digest, saved)))


def is_signed_by(receipt: Receipt, id: str, fleet: str) -> bool:
    try:
        key = Ed25519PublicKey.from_public_bytes(key_of(id))
        key.verify(receipt.signature, _text(fleet, receipt.digest, receipt.saved))
    except InvalidSignature:
        return False
    return True


def _text(fleet: str, digest: bytes, saved: bool) -> bytes:
    return b"mobistream roster receipt 1\0" + fleet.encode() + bytes([saved]) + digest
