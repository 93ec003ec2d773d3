//! The envelope of a monitor's saved state: a version, a checksum, and whose state it is.

use serde::Serialize;
use serde::de::DeserializeOwned;
use sha2::{Digest, Sha256};

/// The format that [`Monitor::checkpoint`](crate::Monitor::checkpoint) writes.
pub const CHECKPOINT_VERSION: u32 = 1;

/// The spec's fingerprint, and the options that shape the state.
pub(crate) type Identity = ([u8; 32], bool, bool);

#[derive(Clone, Copy, Debug, PartialEq, thiserror::Error)]
pub enum CheckpointError {
    #[error("it has format version {0}; a newer pltrace wrote it")]
    Newer(u32),
    #[error("it is damaged")]
    Damaged,
    #[error("it is of another spec, or was made with other options")]
    Foreign,
}

pub(crate) fn seal(identity: Identity, state: &impl Serialize) -> Vec<u8> {
    let mut bytes = postcard::to_extend(&(identity, state), Vec::from(CHECKPOINT_VERSION.to_le_bytes()))
        .expect("all state is serialisable");
    bytes.extend(Sha256::digest(&bytes));
    bytes
}

pub(crate) fn open<T: DeserializeOwned>(identity: Identity, bytes: &[u8]) -> Result<T, CheckpointError> {
    let (sealed, sum) = bytes.split_last_chunk::<32>().ok_or(CheckpointError::Damaged)?;
    let (version, rest) = sealed.split_first_chunk().ok_or(CheckpointError::Damaged)?;
    match (u32::from_le_bytes(*version), postcard::take_from_bytes::<Identity>(rest)) {
        _ if Sha256::digest(sealed)[..] != *sum => Err(CheckpointError::Damaged),
        (version, _) if version > CHECKPOINT_VERSION => Err(CheckpointError::Newer(version)),
        (_, Ok((found, state))) if found == identity => {
            postcard::from_bytes(state).map_err(|_| CheckpointError::Damaged)
        }
        _ => Err(CheckpointError::Foreign),
    }
}
