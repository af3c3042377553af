//! Every structured object is encoded here, with its version.

use std::cell::Cell;

use serde::de::DeserializeOwned;
use serde::{Deserialize, Deserializer, Serialize};

use crate::{Error, Result};

/// Bounds what a damaged length field can make the decoder allocate.
const MAX_DECODED_BYTES: usize = 1 << 30;

/// Blobs of memory are whole pages. No JSON object is, so that a rebuilt index can tell a commit from those.
pub const PAGE: usize = 4096;

/// A structured object that is kept in the store.
pub trait Format: Serialize + DeserializeOwned {
    const NAME: &'static str;
    const VERSION: u32;
    const ENCODING: Encoding;

    /// Reads the body of a binary object whose version is below [`Format::VERSION`]. Bincode has no field names, so each
    /// released version needs a reader here: its own type and a conversion, or [`unpack_version`] if it only lacks fields.
    fn decode_older(version: u32, _body: &[u8]) -> Result<Self> {
        Err(Error::malformed(Self::NAME, format!("no coppice has written version {version}")))
    }

    /// What is left of one that has been thinned, which only a commit can be.
    fn or_thinned(self, _is_thinned: impl FnOnce() -> Result<bool>) -> Result<Self> {
        Ok(self)
    }

    /// What is wrong with one that decodes, and that its readers would trip over.
    fn fault(&self) -> Option<&'static str> {
        None
    }
}

pub enum Encoding {
    /// An object whose first field is `format`, the version.
    Json,
    /// These four bytes, the version as four little-endian bytes, then bincode.
    Binary([u8; 4]),
}

#[derive(Serialize)]
struct Versioned<'a, T> {
    format: u32,
    #[serde(flatten)]
    value: &'a T,
}

#[derive(Deserialize)]
struct Version {
    format: u32,
}

pub fn encode<T: Format>(value: &T) -> Vec<u8> {
    match T::ENCODING {
        Encoding::Json => {
            let mut json = serde_json::to_vec(&Versioned { format: T::VERSION, value })
                .expect("stored types have only string keys");
            json.extend(json.len().is_multiple_of(PAGE).then_some(b' '));
            json
        }
        Encoding::Binary(tag) => [&tag[..], &T::VERSION.to_le_bytes(), &pack(value)].concat(),
    }
}

pub fn decode<T: Format>(bytes: &[u8]) -> Result<T> {
    let value: T = match T::ENCODING {
        Encoding::Json => {
            let malformed = |error| Error::malformed(T::NAME, error);
            let Version { format } = serde_json::from_slice(bytes).map_err(malformed)?;
            check_version(T::NAME, format, T::VERSION)?;
            serde_json::from_slice(bytes).map_err(malformed)
        }
        Encoding::Binary(tag) => {
            let (version, body) = bytes
                .strip_prefix(&tag)
                .and_then(<[u8]>::split_first_chunk)
                .ok_or_else(|| Error::malformed(T::NAME, "it doesn't start with its tag"))?;
            let version = u32::from_le_bytes(*version);
            check_version(T::NAME, version, T::VERSION)?;
            if version < T::VERSION { T::decode_older(version, body) } else { unpack(T::NAME, body) }
        }
    }?;
    value.fault().map_or(Ok(value), |fault| Err(Error::malformed(T::NAME, fault)))
}

// Serde passes no context to a field. What `unpack` reads by itself is always of the newest version.
thread_local!(static VERSION_BEING_READ: Cell<u32> = const { Cell::new(u32::MAX) });

/// Reads an older version of a binary object as the present type, whose later fields are marked with [`since`].
pub fn unpack_version<T: Format>(version: u32, body: &[u8]) -> Result<T> {
    let outer = VERSION_BEING_READ.replace(version);
    let value = unpack(T::NAME, body);
    VERSION_BEING_READ.set(outer);
    value
}

/// For `deserialize_with`: a field that a binary object has from `VERSION` on. In an earlier one it is the default.
pub fn since<'de, const VERSION: u32, D: Deserializer<'de>, T: Deserialize<'de> + Default>(
    deserializer: D,
) -> std::result::Result<T, D::Error> {
    if VERSION_BEING_READ.get() < VERSION { Ok(T::default()) } else { T::deserialize(deserializer) }
}

/// For `deserialize_with`: a field that had the type `Old` before `VERSION`.
pub fn was<'de, const VERSION: u32, Old: Deserialize<'de>, D: Deserializer<'de>, T: Deserialize<'de> + From<Old>>(
    deserializer: D,
) -> std::result::Result<T, D::Error> {
    if VERSION_BEING_READ.get() < VERSION {
        Old::deserialize(deserializer).map(T::from)
    } else {
        T::deserialize(deserializer)
    }
}

pub(crate) fn check_version(what: &'static str, found: u32, known: u32) -> Result<()> {
    if found > known { Err(Error::Newer { what, found, known }) } else { Ok(()) }
}

/// Encodes without a version, for messages between processes of one executable.
pub fn pack<T: Serialize>(value: &T) -> Vec<u8> {
    bincode::serde::encode_to_vec(value, bincode::config::standard()).expect("every sequence has a known length")
}

pub fn unpack<T: DeserializeOwned>(what: &'static str, bytes: &[u8]) -> Result<T> {
    let config = bincode::config::standard().with_limit::<MAX_DECODED_BYTES>();
    match bincode::serde::decode_from_slice(bytes, config) {
        Ok((value, used)) if used == bytes.len() => Ok(value),
        Ok(_) => Err(Error::malformed(what, "bytes follow its end")),
        Err(error) => Err(Error::malformed(what, error)),
    }
}
