//! Files that the job went on writing after its dump.
//!
//! CRIU refuses a file whose length has changed. Cutting it back would alter it, so it is opened here as the job had it
//! open, and handed over. `files.img` is 8 bytes of magic and then entries, each after its length.

use std::collections::BTreeMap;
use std::fs::File;
use std::io::{self, Seek, SeekFrom};
use std::path::Path;

use prost::Message;
use rustix::fs::{Mode, OFlags};

/// From CRIU's `fdinfo.proto`.
#[derive(Message)]
struct Entry {
    #[prost(message, optional, tag = "3")]
    regular: Option<Regular>,
}

/// From its `regfile.proto`.
#[derive(PartialEq, Message)]
struct Regular {
    #[prost(uint32, tag = "2")]
    flags: u32,
    #[prost(uint64, tag = "3")]
    position: u64,
    #[prost(bytes, tag = "6")]
    path: Vec<u8>,
    #[prost(uint64, optional, tag = "8")]
    length: Option<u64>,
}

pub fn reopen(dump: &Path) -> io::Result<Vec<(String, File)>> {
    let image = std::fs::read(dump.join("files.img"))?;
    let mut rest = image.get(8..).unwrap_or_default();
    let mut opened = BTreeMap::<String, Vec<Regular>>::new();
    while let Some((length, entries)) = rest.split_first_chunk() {
        rest = entries;
        let entry =
            rest.split_off(..u32::from_le_bytes(*length) as usize).ok_or(io::ErrorKind::UnexpectedEof)?;
        if let Some(file) = Entry::decode(entry)?.regular {
            opened.entry(String::from_utf8_lossy(&file.path).into_owned()).or_default().push(file);
        }
    }
    let mut grown = Vec::new();
    for (path, uses) in opened {
        let flags = OFlags::from_bits_retain(uses[0].flags);
        let has_grown =
            |now: std::fs::Metadata| now.is_file() && uses[0].length.is_some_and(|then| now.len() > then);
        // All uses of a path would get this one descriptor, and share its position.
        let are_alike = uses.len() == 1
            || uses.iter().all(|it| it.flags == flags.bits() && flags.contains(OFlags::APPEND));
        if are_alike
            && flags.intersects(OFlags::WRONLY | OFlags::RDWR)
            && std::fs::metadata(&path).is_ok_and(has_grown)
        {
            let flags = flags - (OFlags::CREATE | OFlags::EXCL | OFlags::TRUNC);
            let mut file = File::from(rustix::fs::open(&path, flags, Mode::empty())?);
            file.seek(SeekFrom::Start(uses[0].position))?;
            grown.push((path, file));
        }
    }
    Ok(grown)
}
