//! Splits a shell script into its pipelines, and works out the words that it can. It runs nothing.

use std::collections::BTreeMap;
use std::ops::Range;

/// Commands that are joined by `|`, as far as a `;`, `&&`, `||` or the end of a line.
#[derive(Debug, Default, PartialEq)]
pub struct Pipeline<'a> {
    pub span: Range<usize>,
    /// Those of all its commands, as they are written.
    pub words: Vec<&'a str>,
    pub redirections: Vec<&'a str>,
    pub has_pipe: bool,
    /// `||` stands before it.
    pub follows_failure: bool,
}

/// Where a construct that is not understood stands, and what it is.
pub type Unsupported = (usize, &'static str);

/// The end of the word, or of the quoted or bracketed part of one, that begins at `at`.
fn word_end(text: &[u8], mut at: usize, closer: Option<u8>) -> Result<usize, Unsupported> {
    let start = at;
    while let Some(&byte) = text.get(at) {
        at = match (byte, closer) {
            (_, Some(closer)) if byte == closer => return Ok(at + 1),
            (_, Some(b'\'')) => at + 1,
            (b'\\', _) => (at + 2).min(text.len()),
            (b'$', _) if text.get(at + 1) == Some(&b'(') => word_end(text, at + 2, Some(b')'))?,
            (b'$', _) if text.get(at + 1) == Some(&b'{') => word_end(text, at + 2, Some(b'}'))?,
            (b'`', _) => word_end(text, at + 1, Some(byte))?,
            (_, Some(b'"')) => at + 1,
            (b'"' | b'\'', _) => word_end(text, at + 1, Some(byte))?,
            (b'(', Some(b')')) => word_end(text, at + 1, closer)?,
            (_, None) if b" \t\n;&|<>()".contains(&byte) => return Ok(at),
            _ => at + 1,
        };
    }
    if closer.is_some() { Err((start, "a quote or a bracket that is not closed")) } else { Ok(at) }
}

/// The operator of a redirection, with the number of its descriptor.
fn redirection(text: &str) -> Option<&str> {
    let digits = text.len() - text.trim_start_matches(|c: char| c.is_ascii_digit()).len();
    let operators = ["<<<", "<<-", "&>>", "<<", ">>", ">&", "<&", "&>", ">|", "<", ">"];
    let operator = operators.iter().find(|operator| text[digits..].starts_with(**operator))?;
    Some(&text[..digits + operator.len()])
}

pub fn pipelines(text: &str) -> Result<Vec<Pipeline<'_>>, Unsupported> {
    let (mut all, mut current, mut at) = (Vec::new(), Pipeline::default(), 0);
    let mut documents: Vec<String> = Vec::new();
    let mut awaits_command = false;
    while at < text.len() {
        let (rest, start) = (&text[at..], at);
        let line_length = |at: usize| text[at..].find('\n').unwrap_or(text.len() - at);
        let is_empty = current.span.is_empty();
        if let Some(blank) = [" ", "\t", "\\\n"].iter().find(|blank| rest.starts_with(**blank)) {
            at += blank.len();
        } else if rest.starts_with('#') {
            at += line_length(at);
        } else if let Some(separator) = ["\n", ";", "&&", "||"].into_iter().find(|it| rest.starts_with(it)) {
            at += separator.len();
            if !is_empty && !awaits_command {
                let next = Pipeline { follows_failure: separator == "||", ..Pipeline::default() };
                all.push(std::mem::replace(&mut current, next));
            }
            // The text of a here-document begins on the next line.
            while separator == "\n" && !documents.is_empty() && at < text.len() {
                if text[at..at + line_length(at)].trim_start_matches('\t') == documents[0] {
                    documents.remove(0);
                }
                at = (at + line_length(at) + 1).min(text.len());
            }
        } else if rest.starts_with('|') {
            at += if rest.starts_with("|&") { 2 } else { 1 };
            current.has_pipe = true;
            awaits_command = true;
        } else {
            let operator = redirection(rest).unwrap_or_default();
            let word_at = text.len() - rest[operator.len()..].trim_start_matches([' ', '\t']).len();
            at = word_end(text.as_bytes(), word_at, None)?;
            if at == word_at {
                let is_background = text[at..].starts_with('&');
                return Err((at, if is_background { "a command in the background" } else { "parentheses" }));
            } else if operator.is_empty() {
                current.words.push(&text[start..at]);
            } else {
                current.redirections.push(&text[start..at]);
            }
            if operator.ends_with("<<-") || (operator.ends_with("<<") && !operator.ends_with("<<<")) {
                documents.push(text[word_at..at].replace(['\'', '"', '\\'], ""));
            }
            current.span = if is_empty { start } else { current.span.start }..at;
            awaits_command = false;
        }
    }
    all.extend(Some(current).filter(|last| !last.span.is_empty()));
    Ok(all)
}

/// The fields that a word becomes. `None` if only a running shell could tell, or a variable is not in `variables`.
pub fn expand(word: &str, variables: &BTreeMap<String, String>, splits: bool) -> Option<Vec<String>> {
    let mut fields: Vec<Option<String>> = vec![None];
    let push = |fields: &mut Vec<Option<String>>, text: &str| {
        fields.last_mut().map(|field| field.get_or_insert_default().push_str(text))
    };
    let (mut rest, mut is_quoted) = (word, false);
    while let Some(next) = rest.chars().next() {
        let (this, after) = rest.split_at(next.len_utf8());
        rest = after;
        match next {
            '"' => {
                is_quoted = !is_quoted;
                push(&mut fields, "")?;
            }
            '\'' if !is_quoted => {
                let (text, after) = rest.split_once('\'')?;
                push(&mut fields, text)?;
                rest = after;
            }
            '\\' if !is_quoted || rest.starts_with(['"', '\\', '$', '`', '\n']) => {
                let (escaped, after) = rest.split_at(rest.chars().next()?.len_utf8());
                push(&mut fields, escaped.trim_matches('\n'))?;
                rest = after;
            }
            '$' => {
                let length = if rest.starts_with(|c: char| c.is_ascii_digit()) {
                    1
                } else {
                    rest.find(|c: char| !c.is_ascii_alphanumeric() && c != '_').unwrap_or(rest.len())
                };
                let braced = rest.strip_prefix('{').and_then(|inner| inner.split_once('}'));
                let (name, after) = braced.unwrap_or(rest.split_at(length));
                let value = variables.get(name)?;
                rest = after;
                if is_quoted || !splits {
                    push(&mut fields, value)?;
                } else if value.contains(['*', '?', '[']) {
                    return None;
                } else {
                    for (index, part) in value.split([' ', '\t', '\n']).enumerate() {
                        fields.extend((index > 0).then_some(None));
                        if !part.is_empty() {
                            push(&mut fields, part)?;
                        }
                    }
                }
            }
            '`' => return None,
            '~' if word.len() == rest.len() + 1 => {
                push(
                    &mut fields,
                    if rest.is_empty() || rest.starts_with('/') {
                        variables.get("HOME")?
                    } else {
                        return None;
                    },
                )?;
            }
            '*' | '?' | '[' | '{' if splits && !is_quoted => return None,
            _ => push(&mut fields, this)?,
        }
    }
    Some(fields.into_iter().flatten().collect())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn pipelines_end_at_separators_and_nowhere_else() {
        let text =
            "a 'x; y' \\\n  $(b; (c)) 2>&1 && echo \"it's\" |\n d # e; f\ng <<'E' || exit\nh; i\nE\nj\n";
        let all = pipelines(text).unwrap();
        let spans: Vec<&str> = all.iter().map(|pipeline| &text[pipeline.span.clone()]).collect();
        assert_eq!(spans, ["a 'x; y' \\\n  $(b; (c)) 2>&1", "echo \"it's\" |\n d", "g <<'E'", "exit", "j"]);
        assert_eq!(
            (&all[0].words[..], &all[0].redirections[..]),
            (&["a", "'x; y'", "$(b; (c))"][..], &["2>&1"][..])
        );
        assert!(all[1].has_pipe && all[3].follows_failure && !all[4].follows_failure);
        for unsupported in ["a &\nb", "(a)", "a 'b", "a >"] {
            assert!(pipelines(unsupported).is_err(), "{unsupported}");
        }
    }

    #[test]
    fn words_are_worked_out_only_where_that_is_certain() {
        let variables =
            [("A", "x  y"), ("E", ""), ("1", "one")].map(|(k, v)| (k.to_owned(), v.to_owned())).into();
        for (word, fields) in [
            ("$A", Some("x|y")),
            ("\"$A\"", Some("x  y")),
            ("a${E}b'$c'\\ $12", Some("ab$c one2")),
            ("$E", Some("")),
            ("$UNSET", None),
            ("${A:-b}", None),
            ("$(pwd)", None),
            ("run*", None),
        ] {
            assert_eq!(expand(word, &variables, true).map(|it| it.join("|")).as_deref(), fields, "{word}");
        }
    }
}
