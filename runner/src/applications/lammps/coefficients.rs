//! The force field's coefficients in a data file, as commands. For many styles a restart file does not hold them.

use std::fs::File;
use std::io::{self, BufRead, BufReader};
use std::path::Path;
use std::process::{Command, Stdio};

use super::syntax;

/// A section's title without `Coeffs`, its force, and the keyword that its lines get in a command.
const SECTIONS: [(&str, &str, &str); 14] = [
    ("Pair", "pair", ""),
    ("PairIJ", "pair", ""),
    ("Bond", "bond", ""),
    ("Angle", "angle", ""),
    ("BondBond", "angle", "bb"),
    ("BondAngle", "angle", "ba"),
    ("Dihedral", "dihedral", ""),
    ("MiddleBondTorsion", "dihedral", "mbt"),
    ("EndBondTorsion", "dihedral", "ebt"),
    ("AngleTorsion", "dihedral", "at"),
    ("AngleAngleTorsion", "dihedral", "aat"),
    ("BondBond13", "dihedral", "bb13"),
    ("Improper", "improper", ""),
    ("AngleAngle", "improper", "aa"),
];

/// Each command with its force. `offset` gives what `read_data` adds to the types of a force.
pub fn read(path: &Path, offset: impl Fn(&str) -> u64) -> io::Result<Vec<(&'static str, String)>> {
    let file = File::open(path)?;
    if path.extension().is_none_or(|ending| ending != "gz") {
        return commands(BufReader::new(file), offset);
    }
    // LAMMPS needs the same program for it.
    let mut gzip = Command::new("gzip").arg("-dc").stdin(file).stdout(Stdio::piped()).spawn()?;
    let found = gzip.stdout.take().map(|text| commands(BufReader::new(text), offset));
    // The runner, which reaps all of its children, may have come first.
    let _ = gzip.wait();
    found.unwrap_or_else(|| Ok(Vec::new()))
}

fn commands(data: impl BufRead, offset: impl Fn(&str) -> u64) -> io::Result<Vec<(&'static str, String)>> {
    let mut commands = Vec::new();
    let mut section = None;
    // The first line is a title.
    for line in data.split(b'\n').skip(1) {
        let line = line?;
        let line = String::from_utf8_lossy(&line);
        let line = line.split('#').next().unwrap_or_default().trim();
        if line.starts_with(char::is_alphabetic) {
            section = SECTIONS.into_iter().find(|(title, ..)| line.strip_suffix(" Coeffs") == Some(title));
        } else if let Some((title, force, keyword)) = section
            && !line.is_empty()
        {
            let mut words = syntax::words(line);
            if title == "Pair" {
                words.insert(0, words[0].clone());
            }
            for word in words.iter_mut().take(if force == "pair" { 2 } else { 1 }) {
                if let Ok(kind) = word.parse::<u64>() {
                    *word = (kind + offset(force)).to_string();
                }
            }
            if !keyword.is_empty() {
                // Under `hybrid`, a style follows the type.
                let has_style = words.get(1).is_some_and(|word| word.starts_with(char::is_alphabetic));
                words.insert(1 + usize::from(has_style), keyword.to_owned());
            }
            commands.push((force, format!("{force}_coeff {}", words.join(" "))));
        }
    }
    Ok(commands)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn sections_become_commands() {
        let data = "Pair Coeffs\n2 atoms\n\nPair Coeffs # lj\n\n1 0.1 3 # C\n\nAtoms\n\n1 1 0 0 0\n\n\
                    BondBond Coeffs\n\n1 class2 5 6\n2 7 8\n";
        let found = commands(data.as_bytes(), |force| u64::from(force == "pair")).unwrap();
        let found: Vec<_> = found.into_iter().map(|(_, command)| command).collect();
        assert_eq!(found, ["pair_coeff 2 2 0.1 3", "angle_coeff 1 class2 bb 5 6", "angle_coeff 2 bb 7 8"]);
    }
}
