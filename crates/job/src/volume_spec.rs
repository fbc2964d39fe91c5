//! One entry of `[runners.docker] volumes`.

const MODES: [&str; 11] =
    ["ro", "rw", "z", "Z", "nocopy", "shared", "rshared", "slave", "rslave", "private", "rprivate"];

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct VolumeSpec<'a> {
    /// A folder of the host, or a named volume. Without one, the runner provides the storage.
    pub source: Option<&'a str>,
    pub destination: &'a str,
    pub mode: Option<&'a str>,
}

impl<'a> VolumeSpec<'a> {
    pub fn parse(text: &'a str) -> Self {
        let (paths, mode) = match text.rsplit_once(':') {
            Some((paths, mode)) if mode.split(',').all(|word| MODES.contains(&word)) => (paths, Some(mode)),
            _ => (text, None),
        };
        match paths.split_once(':') {
            Some((source, destination)) => Self { source: Some(source), destination, mode },
            None => Self { source: None, destination: paths, mode },
        }
    }
}
