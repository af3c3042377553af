//! Phrases that several messages share.

/// The first `most` names and a count of the rest, such as "a, b and 3 more".
pub fn first_few(names: impl ExactSizeIterator<Item = String>, most: usize) -> String {
    let more = names.len().saturating_sub(most);
    let named = Vec::from_iter(names.take(most)).join(", ");
    if more == 0 { named } else { format!("{named} and {more} more") }
}
