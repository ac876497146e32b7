//! A job file that has been read, and whose defaults are still open.

use std::path::{Path, PathBuf};

use super::written::{EXAMPLES, Written};
use super::{Defaults, Format, IfIgnored, Job, Layout, Notify, Task, WrittenLayout, WrittenNeeds, resolve};
use crate::event::{Needs, Replicas};
use crate::settings_file::{SettingsError, SettingsFile};

#[derive(Clone)]
pub struct JobFile {
    /// Flags of the command line are applied here.
    pub written: Written,
    /// `checkpoint.if_ignored`. Other programs build a [`Written`] field by field, so that type takes no new ones.
    pub if_ignored: Option<String>,
    pub written_layout: WrittenLayout,
    pub written_needs: WrittenNeeds,
    pub notify: Option<Notify>,
    pub(super) path: Option<PathBuf>,
    pub(super) file: SettingsFile,
    pub(super) task: Option<Task>,
    /// The name is that of one task already.
    pub(super) is_name_final: bool,
}

impl JobFile {
    /// Without a path, the job has only what the command line then gives it.
    pub fn read(path: Option<&Path>) -> Result<Self, SettingsError> {
        let file = match path {
            Some(path) => SettingsFile::read(path, EXAMPLES)?,
            None => SettingsFile::new(Path::new("the command line"), String::new(), EXAMPLES),
        };
        Self::parse(path, file)
    }

    pub fn from_text(path: &Path, text: &str) -> Result<Self, SettingsError> {
        Self::parse(Some(path), SettingsFile::new(path, text.to_owned(), EXAMPLES))
    }

    fn parse(path: Option<&Path>, file: SettingsFile) -> Result<Self, SettingsError> {
        let apart = [&WrittenLayout::KEYS[..], &WrittenNeeds::KEYS, &[Notify::KEY]].concat();
        let (written, if_ignored) = file.parse_apart_from(&apart, "checkpoint", "if_ignored")?;
        Ok(Self {
            written,
            if_ignored,
            written_layout: file.parse()?,
            written_needs: file.parse()?,
            notify: Notify::read(&file)?,
            path: path.map(Path::to_owned),
            file,
            task: None,
            is_name_final: false,
        })
    }

    pub fn needs(&self) -> Result<Needs, SettingsError> {
        self.written_needs.needs(&self.file)
    }

    /// `None` for a single copy.
    pub fn replicas(&self) -> Result<Option<Replicas>, SettingsError> {
        self.written_needs.replicas(&self.file)
    }

    /// A job file with these settings, the command line's among them. It lacks the keys that only `relume submit` reads.
    pub fn to_text(&self) -> String {
        const HAS_TOML_TYPES: &str = "the settings were read from TOML, or from text";
        let mut table = toml::Table::try_from(&self.written).expect(HAS_TOML_TYPES);
        table.extend(toml::Table::try_from(&self.written_layout).expect(HAS_TOML_TYPES));
        if let Some((toml::Value::Table(checkpoint), word)) =
            table.get_mut("checkpoint").zip(self.if_ignored.clone())
        {
            checkpoint.insert("if_ignored".into(), word.into());
        }
        if let Some(notify) = &self.notify {
            table.insert(Notify::KEY.into(), toml::Value::try_from(notify).expect(HAS_TOML_TYPES));
        }
        table.to_string()
    }

    pub fn if_ignored(&self) -> Result<IfIgnored, SettingsError> {
        Ok(self
            .file
            .value("checkpoint.if_ignored", self.if_ignored.as_deref(), str::parse)?
            .unwrap_or_default())
    }

    pub fn layout(&self) -> Result<Layout, SettingsError> {
        self.written_layout.resolve(&self.file)
    }

    pub fn text(&self) -> &str {
        self.file.text()
    }

    /// Whether the job has a name of its user's choosing, in a key or as that of its file.
    pub fn is_named(&self) -> bool {
        self.path.is_some() || self.written.name.is_some()
    }

    /// As it is written, or else after the file or the program.
    pub fn name(&self) -> String {
        let program = || Path::new(self.written.command.first()?).file_name();
        let named_after = self.path.as_deref().and_then(Path::file_stem).or_else(program);
        self.written
            .name
            .clone()
            .unwrap_or_else(|| named_after.unwrap_or_default().to_string_lossy().into_owned())
    }

    /// The job's working directory.
    pub fn folder(&self) -> Result<PathBuf, SettingsError> {
        let folder =
            self.path.as_deref().and_then(Path::parent).filter(|folder| !folder.as_os_str().is_empty());
        let folder = folder.unwrap_or(Path::new(".")).canonicalize();
        folder.map_err(|error| self.fault("command", format!("its folder cannot be used: {error}")))
    }

    pub fn format(&self) -> Result<Format, SettingsError> {
        resolve::check_command("command", &self.written.command, &self.file)?;
        let format = self.written.checkpoint.as_ref().and_then(|table| table.format.as_deref());
        Ok(self.file.value("checkpoint.format", format, str::parse)?.unwrap_or(Format::Files))
    }

    /// A fault in the value of `key`, with the file's name and the key's line.
    pub fn fault(&self, key: &str, problem: impl Into<String>) -> SettingsError {
        self.file.fault(key, problem)
    }

    /// Checks the settings, and takes from `defaults` those that are left out.
    pub fn resolve(&self, format: Format, defaults: Defaults) -> Result<Job, SettingsError> {
        resolve::resolve(self, format, defaults)
    }

    /// The same with what the format and the command imply, and without a look at the application's input.
    pub fn resolve_by_format(&self) -> Result<Job, SettingsError> {
        let format = self.format()?;
        self.resolve(format, Defaults::of(format, &self.written.command))
    }
}
