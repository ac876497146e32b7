//! A CP2K input as a tree of sections, which can be changed and written out again.

use std::fmt;

use crate::applications::Refusal;

const MOST_LEVELS: usize = 64;

#[derive(Clone, Debug, Default)]
pub struct Section {
    /// In upper case.
    name: String,
    /// What follows the name, such as `OFF`.
    parameter: String,
    items: Vec<Item>,
}

#[derive(Clone, Debug)]
enum Item {
    Line(String),
    Section(Section),
}

fn first_word(line: &str) -> &str {
    line.trim_start().split([' ', '\t', '#', '!']).next().unwrap_or_default()
}

/// The word after the first, without its quotes. A keyword that stands alone has an empty one.
fn second_word(line: &str) -> &str {
    let rest = line.trim_start()[first_word(line).len()..].trim_start();
    match rest.chars().next() {
        Some(quote @ ('"' | '\'')) => rest[1..].split(quote).next().unwrap_or_default(),
        _ => first_word(rest),
    }
}

fn is_keyword(item: &Item, names: &[&str]) -> bool {
    matches!(item, Item::Line(line) if names.iter().any(|name| first_word(line).eq_ignore_ascii_case(name)))
}

impl Section {
    pub fn parse(lines: Vec<String>) -> Result<Self, Refusal> {
        let (mut current, mut outer) = (Self::default(), Vec::<Self>::new());
        for line in lines {
            match first_word(&line).to_ascii_uppercase().strip_prefix('&') {
                Some("END") => {
                    let closed = std::mem::replace(
                        &mut current,
                        outer.pop().ok_or_else(|| Refusal("an &END has no section".into()))?,
                    );
                    current.items.push(Item::Section(closed));
                }
                Some(_) if outer.len() == MOST_LEVELS => {
                    return Err(Refusal("its sections are nested too deeply".into()));
                }
                Some(name) => {
                    let parameter = line.trim_start()[first_word(&line).len()..].trim().to_owned();
                    let opened = Self { name: name.to_owned(), parameter, items: Vec::new() };
                    outer.push(std::mem::replace(&mut current, opened));
                }
                None => current.items.push(Item::Line(line)),
            }
        }
        if outer.is_empty() { Ok(current) } else { Err(Refusal(format!("&{} has no &END", current.name))) }
    }

    pub fn sections<'a>(&'a self, name: &str) -> impl Iterator<Item = &'a Self> {
        self.items.iter().filter_map(move |item| match item {
            Item::Section(section) if section.name == name => Some(section),
            _ => None,
        })
    }

    /// By a path such as `MOTION/MD`.
    pub fn section(&self, path: &str) -> Option<&Self> {
        path.split('/').try_fold(self, |section, name| section.sections(name).next())
    }

    /// A section that is not there is made.
    pub fn section_mut(&mut self, path: &str) -> &mut Self {
        path.split('/').fold(self, |section, name| {
            if section.sections(name).next().is_none() {
                section.items.push(Item::Section(Self { name: name.to_owned(), ..Self::default() }));
            }
            let found = section.items.iter_mut().find_map(|item| match item {
                Item::Section(inner) if inner.name == name => Some(inner),
                _ => None,
            });
            found.expect("it was just made")
        })
    }

    pub fn remove_section(&mut self, name: &str) {
        self.items.retain(|item| !matches!(item, Item::Section(section) if section.name == name));
    }

    pub fn is_off(&self) -> bool {
        first_word(&self.parameter).eq_ignore_ascii_case("OFF")
    }

    /// The value of a keyword that goes by any of these names.
    pub fn value(&self, names: &[&str]) -> Option<&str> {
        self.items.iter().rev().find_map(|item| match item {
            Item::Line(line) if is_keyword(item, names) => Some(second_word(line)),
            _ => None,
        })
    }

    /// The value of a keyword at a path such as `MOTION/MD/STEPS`, in upper case.
    pub fn word(&self, path: &str) -> Option<String> {
        let (section, keyword) = path.rsplit_once('/')?;
        Some(self.section(section)?.value(&[keyword])?.to_ascii_uppercase())
    }

    pub fn number(&self, path: &str) -> Option<u64> {
        self.word(path)?.parse().ok()
    }

    pub fn switch(&self, path: &str) -> Option<bool> {
        Some(!["F", "FALSE", ".FALSE.", "N", "NO", "OFF", "0"].contains(&self.word(path)?.as_str()))
    }

    /// Gives a keyword its value, under the first of its names.
    pub fn set(&mut self, names: &[&str], value: impl fmt::Display) {
        self.items.retain(|item| !is_keyword(item, names));
        self.items.insert(0, Item::Line(format!("{} {value}", names[0])));
    }
}

impl fmt::Display for Section {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        self.items.iter().try_for_each(|item| match item {
            Item::Line(line) => writeln!(out, "{line}"),
            Item::Section(inner) => writeln!(out, "&{0} {1}\n{inner}&END {0}", inner.name, inner.parameter),
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn parse(text: &str) -> Result<Section, Refusal> {
        Section::parse(text.lines().map(String::from).collect())
    }

    #[test]
    fn a_keyword_is_changed_in_its_own_section_only() {
        let mut input = parse("&global\n project 'a b' # c\n&end\n&MOTION\n&MD\n&X OFF\nSTEPS 1\n&END\n steps 90!\n&END MD\n&END").unwrap();
        assert_eq!(input.section("GLOBAL").unwrap().value(&["PROJECT"]), Some("a b"));
        assert_eq!(input.number("MOTION/MD/STEPS"), Some(90));
        input.section_mut("MOTION/MD").set(&["STEPS"], 50);
        input.section_mut("EXT_RESTART").set(&["RESTART_COUNTERS"], "F");
        let again = parse(&input.to_string()).unwrap();
        assert_eq!((again.number("MOTION/MD/STEPS"), again.number("MOTION/MD/X/STEPS")), (Some(50), Some(1)));
        assert!(again.section("MOTION/MD/X").unwrap().is_off());
        assert_eq!(again.switch("EXT_RESTART/RESTART_COUNTERS"), Some(false));
        assert_eq!(parse("&A\n&B\n&END").unwrap_err().0, "&A has no &END");
    }
}
