//! Reading a command that may have launchers and wrappers before its program.

/// The last part of a path.
pub fn program_name(word: &str) -> &str {
    word.rsplit('/').next().unwrap_or_default()
}
