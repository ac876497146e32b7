//! How LAMMPS divides a script into lines, and a line into words.

use std::ops::Range;

const TRIPLE_QUOTE: &str = r#"""""#;

/// Each command's text, with the number of its first line. A line goes on after `&`, and within triple quotes.
pub fn lines(script: &str) -> Vec<(usize, String)> {
    let mut lines = Vec::new();
    let mut unfinished: Option<(usize, String)> = None;
    for (index, line) in script.lines().enumerate() {
        let (number, mut text) = unfinished.take().unwrap_or((index + 1, String::new()));
        text.push_str(line.trim_end());
        if text.ends_with('&') {
            text.pop();
            unfinished = Some((number, text));
        } else if text.matches(TRIPLE_QUOTE).count() % 2 == 1 {
            unfinished = Some((number, text + "\n"));
        } else {
            lines.push((number, text));
        }
    }
    lines.extend(unfinished);
    lines
}

/// The length of the quotation with which `text` begins, if it begins with one.
fn quotation_length(text: &str) -> Option<usize> {
    let mark = [TRIPLE_QUOTE, "\"", "'"].into_iter().find(|mark| text.starts_with(mark))?;
    Some(text[mark.len()..].find(mark).map_or(text.len(), |end| end + 2 * mark.len()))
}

fn find_unquoted(text: &str, wanted: char) -> Option<usize> {
    let mut at = 0;
    while let Some(next) = text[at..].chars().next() {
        if next == wanted {
            return Some(at);
        }
        at += quotation_length(&text[at..]).unwrap_or(next.len_utf8());
    }
    None
}

pub fn without_comment(line: &str) -> &str {
    &line[..find_unquoted(line, '#').unwrap_or(line.len())]
}

/// Where the first `$x`, `${name}` or `$(formula)` outside of quotes stands.
fn first_substitution(text: &str) -> Option<Range<usize>> {
    let start = find_unquoted(text, '$')?;
    let rest = &text[start + 1..];
    let length = match rest.chars().next()? {
        '{' => rest.find('}')? + 1,
        '(' => {
            let mut depth = 0;
            rest.find(|c| {
                depth += i32::from(c == '(') - i32::from(c == ')');
                depth == 0
            })? + 1
        }
        letter => letter.len_utf8(),
    };
    Some(start..start + 1 + length)
}

/// Replaces each `$x`, `${name}` and `$(formula)` outside of quotes, which `value` gets as it is written.
pub fn substitute(mut text: &str, mut value: impl FnMut(&str) -> String) -> String {
    let mut result = String::new();
    while let Some(found) = first_substitution(text) {
        result += &text[..found.start];
        result += &value(&text[found.clone()]);
        text = &text[found.end..];
    }
    result + text
}

/// The words of a line, each with its quotes.
pub fn words(line: &str) -> Vec<String> {
    let mut words = Vec::new();
    let mut rest = line.trim_start();
    while !rest.is_empty() {
        let length = quotation_length(rest).or_else(|| rest.find(char::is_whitespace)).unwrap_or(rest.len());
        words.push(rest[..length].to_owned());
        rest = rest[length..].trim_start();
    }
    words
}

pub fn unquoted(word: &str) -> &str {
    let within = |mark| word.strip_prefix(mark)?.strip_suffix(mark);
    [TRIPLE_QUOTE, "\"", "'"].into_iter().find_map(within).unwrap_or(word)
}

/// One word, in which nothing is substituted.
pub fn quoted(text: &str) -> String {
    let mark = ["\"", "'"].into_iter().find(|mark| !text.contains(mark)).unwrap_or(TRIPLE_QUOTE);
    format!("{mark}{text}{mark}")
}

pub fn is_name_char(c: char) -> bool {
    c.is_ascii_alphanumeric() || c == '_'
}

/// Whether `name` stands in `text`, and not as a part of a longer name.
pub fn mentions(text: &str, name: &str) -> bool {
    text.split(|c| !is_name_char(c)).any(|found| found == name)
}

/// Renames a keyword in a formula. `${keyword}` is a variable, and stays.
pub fn rename(formula: &str, keyword: &str, to: &str) -> String {
    let renamed = |piece: &str| match piece.strip_prefix(keyword) {
        Some(rest) if !rest.starts_with(|c| is_name_char(c) || c == '}') => format!("{to}{rest}"),
        _ => piece.to_owned(),
    };
    formula.split_inclusive(|c| !is_name_char(c)).map(renamed).collect()
}

/// Whether LAMMPS could give a file this name, if it puts the step in the place of the pattern's `*`.
pub fn is_named_by(name: &str, pattern: &str) -> bool {
    let Some((before, after)) = pattern.split_once('*') else { return name == pattern };
    let step = name.strip_prefix(before).and_then(|rest| rest.strip_suffix(after));
    step.is_some_and(|step| step == "*" || step.parse::<u64>().is_ok())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_command_goes_on_after_an_ampersand_and_within_triple_quotes() {
        let found = lines("fix 1 all &  \r\n  nve\nprint \"\"\"a\nb\"\"\"\nrun 1");
        let expected = [(1, "fix 1 all   nve"), (3, "print \"\"\"a\nb\"\"\""), (5, "run 1")];
        assert_eq!(found, expected.map(|(number, text)| (number, text.to_owned())));
    }

    #[test]
    fn quotes_hide_comments_spaces_and_variables() {
        let line = without_comment(r#"print "a # $b" file $c${dé}$((1)*2). # it's"#);
        let line = substitute(line, |found| format!("<{}>", &found[1..]));
        assert_eq!(words(&line), ["print", r#""a # $b""#, "file", "<c><{dé}><((1)*2)>."]);
    }

    #[test]
    fn only_a_whole_keyword_is_renamed() {
        assert_eq!(
            rename("time*v_time+${time}-timeremain/time", "time", "T"),
            "T*v_time+${time}-timeremain/T"
        );
    }
}
