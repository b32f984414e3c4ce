//! A size as people write it.

/// The width and the height in a text such as `1920x1080`, which may also have `×` or `*`, and spaces.
///
/// ```
/// assert_eq!(ggdit::parse_size("1920 × 1080"), Some((1920, 1080)));
/// assert_eq!(ggdit::parse_size("XL"), None);
/// ```
pub fn parse_size(text: &str) -> Option<(usize, usize)> {
    let (width, height) = text.split_once(['x', 'X', '×', '*'])?;
    Some((width.trim().parse().ok()?, height.trim().parse().ok()?))
}
