//! The cluster key, and the seal that it puts on every message.
//!
//! A sealed message is the payload, a 16-byte keyed BLAKE3 tag over topic, message key and payload, and one byte
//! for the version of this layout. It is authenticated, not encrypted.

use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};

use crate::Topic;

const VERSION: u8 = 1;
const TAG_BYTES: usize = 16;

#[derive(Clone)]
pub struct ClusterKey([u8; 32]);

#[derive(Debug, thiserror::Error)]
pub enum KeyError {
    #[error(
        "cannot read the cluster key {path:?}: {cause}; copy it from the folder that `relume init` wrote"
    )]
    Unreadable { path: PathBuf, cause: std::io::Error },
    #[error("the cluster key {0:?} is open to every user; run `chmod 600` on it")]
    Exposed(PathBuf),
    #[error(
        "{0:?} is not a cluster key of 64 hexadecimal digits; copy it from the folder that `relume init` wrote"
    )]
    Malformed(PathBuf),
}

impl ClusterKey {
    pub fn generate() -> Self {
        let mut key = [0; 32];
        getrandom::fill(&mut key).expect("Linux has had getrandom(2) since 3.17");
        Self(key)
    }

    pub fn load(path: &Path) -> Result<Self, KeyError> {
        let unreadable = |cause| KeyError::Unreadable { path: path.to_owned(), cause };
        if std::fs::metadata(path).map_err(unreadable)?.permissions().mode() & 0o007 != 0 {
            return Err(KeyError::Exposed(path.to_owned()));
        }
        let text = std::fs::read_to_string(path).map_err(unreadable)?;
        let key = blake3::Hash::from_hex(text.trim()).map_err(|_| KeyError::Malformed(path.to_owned()))?;
        Ok(Self(key.into()))
    }

    pub fn to_hex(&self) -> String {
        blake3::Hash::from(self.0).to_string()
    }

    pub(crate) fn seal(&self, topic: Topic, key: &[u8], payload: &[u8]) -> Vec<u8> {
        [payload, &self.tag(topic, key, payload), &[VERSION]].concat()
    }

    pub(crate) fn open(&self, topic: Topic, key: &[u8], mut sealed: Vec<u8>) -> Option<Vec<u8>> {
        let (rest, [VERSION]) = sealed.split_last_chunk()? else { return None };
        let (payload, tag) = rest.split_last_chunk::<TAG_BYTES>()?;
        let authentic = constant_time_eq::constant_time_eq_16(tag, &self.tag(topic, key, payload));
        sealed.truncate(payload.len());
        authentic.then_some(sealed)
    }

    fn tag(&self, topic: Topic, key: &[u8], payload: &[u8]) -> [u8; TAG_BYTES] {
        let mut hasher = blake3::Hasher::new_keyed(&self.0);
        for field in [topic.as_str().as_bytes(), key, payload] {
            hasher.update(&(field.len() as u64).to_le_bytes()).update(field);
        }
        let mut tag = [0; TAG_BYTES];
        hasher.finalize_xof().fill(&mut tag);
        tag
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_seal_holds_only_for_its_cluster_topic_key_and_bytes() {
        let key = ClusterKey::generate();
        let sealed = key.seal(Topic::Commands, b"n1", b"restart");
        assert_eq!(key.open(Topic::Commands, b"n1", sealed.clone()).as_deref(), Some(&b"restart"[..]));
        assert_eq!(key.open(Topic::Events, b"n1", sealed.clone()), None);
        assert_eq!(key.open(Topic::Commands, b"n2", sealed.clone()), None);
        assert_eq!(ClusterKey::generate().open(Topic::Commands, b"n1", sealed.clone()), None);
        for at in 0..sealed.len() {
            let mut damaged = sealed.clone();
            damaged[at] ^= 1;
            assert_eq!(key.open(Topic::Commands, b"n1", damaged), None);
            assert_eq!(key.open(Topic::Commands, b"n1", sealed[..at].to_vec()), None);
        }
    }

    #[test]
    fn a_key_that_everyone_can_read_is_refused() {
        let file = tempfile::NamedTempFile::new().unwrap();
        let key = ClusterKey::generate();
        std::fs::write(&file, key.to_hex() + "\n").unwrap();
        assert_eq!(ClusterKey::load(file.path()).unwrap().0, key.0);
        std::fs::set_permissions(&file, PermissionsExt::from_mode(0o644)).unwrap();
        assert!(matches!(ClusterKey::load(file.path()), Err(KeyError::Exposed(_))));
    }
}
