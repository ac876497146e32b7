//! Python's pickles. None is ever loaded: their opcodes, as `pickletools` lists them, are only walked.

use std::fs::File;
use std::io::{self, BufReader, ErrorKind, Read};

use crate::checkpoint::FileInfo;
use crate::checkpoint::listing::{Unreadable, if_present};

const PROTO: u8 = 0x80;
pub const FRAME: u8 = 0x95;
pub const STOP: u8 = b'.';

/// What follows an opcode of the binary protocols.
pub enum Argument {
    Bytes(usize),
    /// A length of this many bytes, and then as many bytes as that says.
    Counted(usize),
    /// A module and a name, each on a line.
    TwoLines,
}

/// `None` for a byte that is no such opcode.
pub fn argument_of(opcode: u8) -> Option<Argument> {
    Some(match opcode {
        b'K' | b'h' | b'q' | PROTO | 0x82 => Argument::Bytes(1),
        b'M' | 0x83 => Argument::Bytes(2),
        b'J' | b'j' | b'r' | 0x84 => Argument::Bytes(4),
        b'G' | FRAME => Argument::Bytes(8),
        b'C' | b'U' | 0x8a | 0x8c => Argument::Counted(1),
        b'B' | b'T' | b'X' | 0x8b => Argument::Counted(4),
        0x8d | 0x8e | 0x96 => Argument::Counted(8),
        b'c' => Argument::TwoLines,
        0x81 | 0x85..=0x89 | 0x8f..=0x94 | 0x97 | 0x98 => Argument::Bytes(0),
        _ if b"().012NQR]abdelostu}".contains(&opcode) => Argument::Bytes(0),
        _ => return None,
    })
}

pub fn little_endian(bytes: &[u8]) -> u64 {
    bytes.iter().rev().fold(0, |number, &byte| number << 8 | u64::from(byte))
}

/// Whether the file is one or more pickles, of which the last runs past the file's end.
pub fn is_cut(file: &FileInfo) -> Result<bool, Unreadable> {
    // joblib puts raw arrays among the opcodes, so a file that ends as a pickle does is not walked.
    if !matches!(file.read(0, 2)?[..], [PROTO, 2..=5]) || file.tail(1)? == [STOP] {
        return Ok(false);
    }
    match File::open(&file.path).and_then(|opened| walk(BufReader::new(opened))) {
        Err(error) if error.kind() == ErrorKind::UnexpectedEof => Ok(true),
        other => if_present(other, &file.path).map(|_| false),
    }
}

/// Returns once the bytes are no pickle, as are the tensors after those of an old `torch.save`.
fn walk(mut reader: BufReader<File>) -> io::Result<()> {
    let number = |reader: &mut BufReader<File>, width: usize| {
        let mut bytes = [0; 8];
        reader.read_exact(&mut bytes[..width]).map(|()| little_endian(&bytes))
    };
    loop {
        let opcode = number(&mut reader, 1)? as u8;
        let length = match argument_of(opcode) {
            _ if opcode == STOP => match number(&mut reader, 2).map(u64::to_le_bytes) {
                Ok([PROTO, 2..=5, ..]) => 0,
                _ => return Ok(()),
            },
            None => return Ok(()),
            Some(Argument::Bytes(length)) => length as u64,
            Some(Argument::Counted(width)) => number(&mut reader, width)?,
            Some(Argument::TwoLines) => {
                for _ in 0..2 {
                    io::BufRead::skip_until(&mut reader, b'\n')?;
                }
                0
            }
        };
        // No file is that long, so these bytes are no length.
        let Ok(length @ ..0x100_0000_0000) = i64::try_from(length) else { return Ok(()) };
        reader.seek_relative(length)?;
    }
}
