//! Reads a TOML file so that every fault names the file, the line, the key and the remedy.

use std::fmt;
use std::fs::File;
use std::io::Read;
use std::path::{Path, PathBuf};

use serde::de::DeserializeOwned;
use toml::de::{DeTable, DeValue};

use crate::text::Plain;

const MAX_BYTES: u64 = 1 << 20;

/// A right line for each key, by its dotted name. The remedy for a key is its own line, else its nearest parent's.
pub type Examples = &'static [(&'static str, &'static str)];

#[derive(Debug, thiserror::Error)]
pub struct SettingsError {
    pub path: PathBuf,
    pub line: Option<usize>,
    pub key: Option<String>,
    pub problem: String,
    pub remedy: String,
}

impl fmt::Display for SettingsError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}", Plain(self.path.display()))?;
        if let Some(line) = self.line {
            write!(f, ", line {line}")?;
        }
        if let Some(key) = &self.key {
            write!(f, ", key `{}`", Plain(key))?;
        }
        write!(f, ": {}\n  {}", Plain(&self.problem), self.remedy)
    }
}

#[derive(Clone)]
pub struct SettingsFile {
    path: PathBuf,
    text: String,
    examples: Examples,
}

impl SettingsFile {
    pub fn read(path: &Path, examples: Examples) -> Result<Self, SettingsError> {
        let fault = |problem: String, remedy: &str| SettingsError {
            path: path.to_owned(),
            line: None,
            key: None,
            problem,
            remedy: remedy.to_owned(),
        };
        let mut text = String::new();
        File::open(path).and_then(|file| file.take(MAX_BYTES + 1).read_to_string(&mut text)).map_err(
            |error| fault(error.to_string(), "Give the path of a readable TOML file, saved as UTF-8."),
        )?;
        if text.len() as u64 > MAX_BYTES {
            return Err(fault("it is larger than the limit of 1 MiB".into(), "Is this the right file?"));
        }
        Ok(Self::new(path, text, examples))
    }

    pub fn new(path: &Path, text: String, examples: Examples) -> Self {
        Self { path: path.to_owned(), text, examples }
    }

    pub fn text(&self) -> &str {
        &self.text
    }

    pub fn parse<T: DeserializeOwned>(&self) -> Result<T, SettingsError> {
        self.deserialize(toml::Deserializer::parse(&self.text).map_err(|error| self.syntax_fault(&error))?)
    }

    /// The same for a file that may also have `top_keys`, which are left out.
    pub(crate) fn parse_without<T: DeserializeOwned>(&self, top_keys: &[&str]) -> Result<T, SettingsError> {
        self.deserialize_without(self.document()?, top_keys)
    }

    /// The same for a file that may also have `key`, whose text is given beside the rest.
    pub(crate) fn parse_apart_from<T: DeserializeOwned>(
        &self,
        top_keys: &[&str],
        table: &str,
        key: &str,
    ) -> Result<(T, Option<String>), SettingsError> {
        let mut document = self.document()?;
        let value = match document.get_mut().get_mut(table).map(|table| table.get_mut()) {
            Some(DeValue::Table(table)) => table.remove(key),
            _ => None,
        };
        let text = match value.as_ref().map(|value| value.get_ref().as_str()) {
            Some(None) => return Err(self.fault(&format!("{table}.{key}"), "expected a word in quotes")),
            text => text.flatten().map(String::from),
        };
        Ok((self.deserialize_without(document, top_keys)?, text))
    }

    fn document(&self) -> Result<toml::Spanned<DeTable<'_>>, SettingsError> {
        DeTable::parse(&self.text).map_err(|error| self.syntax_fault(&error))
    }

    fn deserialize_without<T: DeserializeOwned>(
        &self,
        mut document: toml::Spanned<DeTable>,
        top_keys: &[&str],
    ) -> Result<T, SettingsError> {
        for key in top_keys {
            document.get_mut().remove(*key);
        }
        let name_top_keys = |mut error: SettingsError| {
            if error.problem.starts_with("unknown key")
                && error.key.as_ref().is_some_and(|key| !key.contains('.'))
            {
                error.problem.extend(top_keys.iter().map(|key| format!(", `{key}`")));
            }
            error
        };
        self.deserialize(document.into()).map_err(name_top_keys)
    }

    fn deserialize<T: DeserializeOwned>(&self, document: toml::Deserializer) -> Result<T, SettingsError> {
        serde_path_to_error::deserialize(document).map_err(|error| {
            let (path, problem) = (error.path().to_string(), error.inner().message());
            let missing = problem.strip_prefix("missing field `").and_then(|rest| rest.strip_suffix('`'));
            let key = match missing {
                Some(field) => format!("{path}.{field}").trim_start_matches('.').to_owned(),
                None => path.split('[').next().unwrap_or_default().to_owned(),
            };
            let fault = self.fault(&key, problem.replace(" field `", " key `"));
            SettingsError { line: error.inner().span().map(|span| self.line_at(span.start)), ..fault }
        })
    }

    /// A fault in the value of `key`, placed at that key or else at its nearest parent.
    pub fn fault(&self, key: &str, problem: impl Into<String>) -> SettingsError {
        let problem = problem.into();
        let example = std::iter::successors(Some(key), |key| Some(key.rsplit_once('.')?.0))
            .find_map(|key| self.examples.iter().find(|(name, _)| *name == key));
        let belongs_at_top =
            key.rsplit_once('.').is_some_and(|(_, last)| self.examples.iter().any(|(name, _)| *name == last));
        let remedy = match example {
            _ if belongs_at_top && problem.starts_with("unknown") => {
                "Move the line above the first [table].".to_owned()
            }
            Some((_, example)) => format!("Write it like this: {example}"),
            None => "Correct the key's spelling, or remove the line.".to_owned(),
        };
        SettingsError {
            path: self.path.clone(),
            line: self.line_of(key),
            key: Some(key.to_owned()),
            problem,
            remedy,
        }
    }

    /// Reads the text of `key`, if it is given, through `parse`.
    pub fn value<T, E: ToString>(
        &self,
        key: &str,
        text: Option<&str>,
        parse: impl FnOnce(&str) -> Result<T, E>,
    ) -> Result<Option<T>, SettingsError> {
        text.map(parse).transpose().map_err(|problem| self.fault(key, problem.to_string()))
    }

    fn syntax_fault(&self, error: &toml::de::Error) -> SettingsError {
        let line = error.span().map(|span| self.line_at(span.start));
        let source = line.and_then(|line| self.text.lines().nth(line - 1));
        SettingsError {
            path: self.path.clone(),
            line,
            key: source
                .and_then(|text| text.split_once('='))
                .map(|(key, _)| key.trim().chars().take(60).collect()),
            problem: error.message().to_owned(),
            remedy:
                "Write each key once, as `key = value`. Put text in \"quotes\", or in 'single quotes' if it \
                     holds a backslash."
                    .to_owned(),
        }
    }

    fn line_of(&self, key: &str) -> Option<usize> {
        let root = DeTable::parse(&self.text).ok()?;
        let (mut table, mut offset) = (Some(root.get_ref()), None);
        for name in key.split('.') {
            let Some((found, value)) = table.and_then(|table| table.get_key_value(name)) else { break };
            table = value.get_ref().as_table();
            offset = Some(found.span().start);
        }
        offset.map(|offset| self.line_at(offset))
    }

    fn line_at(&self, offset: usize) -> usize {
        1 + self.text.bytes().take(offset).filter(|&byte| byte == b'\n').count()
    }
}
