//! Paths judged by their text alone.

/// Resolves `.`, `..` and doubled slashes as if `path` began at the root, which it cannot leave.
pub fn rooted(path: &str) -> String {
    let mut parts = Vec::new();
    for part in path.split('/') {
        match part {
            "" | "." => {}
            ".." => drop(parts.pop()),
            _ => parts.push(part),
        }
    }
    format!("/{}", parts.join("/"))
}

/// `path` as an absolute path, starting from `base` if it is relative.
pub fn absolute(base: &str, path: &str) -> String {
    if path.starts_with('/') { rooted(path) } else { rooted(&format!("{base}/{path}")) }
}

/// What follows `folder` in `path`, both of them rooted. Empty if they are the same.
pub fn within<'a>(folder: &str, path: &'a str) -> Option<&'a str> {
    let rest = path.strip_prefix(folder.trim_end_matches('/'))?;
    if rest.is_empty() { Some(rest) } else { rest.strip_prefix('/') }
}
