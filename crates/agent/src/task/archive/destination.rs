//! The project's folder while an archive is unpacked into it.
//!
//! Nothing is written outside it: every folder is resolved to its real path first, and the archive's
//! own links are made last. Nothing is replaced before [`Destination::commit`], and without that
//! call all that was added is taken away again.

use std::{
    collections::{BTreeSet, HashMap, HashSet},
    fs::{self, File, Permissions},
    io::{self, Read},
    os::unix::fs::{OpenOptionsExt, PermissionsExt, fchown, lchown, symlink},
    path::{Component, Path, PathBuf},
    time::{Duration, SystemTime},
};

use anyhow::{Context, bail, ensure};
use filetime::FileTime;

use crate::{log::LogWriter, task::Console};

#[derive(Clone, Copy)]
pub struct Attributes {
    pub mode: u32,
    pub modified: Option<u64>,
    pub owner: Option<(u32, u32)>,
}

pub struct Destination {
    root: PathBuf,
    real_folders: HashMap<PathBuf, PathBuf>,
    /// Ordered, so that a folder comes before those in it.
    new_folders: BTreeSet<PathBuf>,
    /// Where each file is written, and where it belongs if something else is there still.
    files: Vec<(PathBuf, Option<PathBuf>)>,
    taken: HashSet<PathBuf>,
    links: Vec<(PathBuf, PathBuf, Attributes)>,
    folders: Vec<(PathBuf, Attributes)>,
}

impl Destination {
    pub fn new(project: &Path) -> anyhow::Result<Self> {
        let root = project.canonicalize().with_context(|| format!("finding {}", project.display()))?;
        Ok(Self {
            real_folders: HashMap::from([(PathBuf::new(), root.clone())]),
            root,
            new_folders: BTreeSet::new(),
            files: Vec::new(),
            taken: HashSet::new(),
            links: Vec::new(),
            folders: Vec::new(),
        })
    }

    pub fn add_folder(&mut self, name: &Path, attributes: Attributes) -> anyhow::Result<()> {
        let real = self.real_folder(&inside(name)?)?;
        if real != self.root {
            self.folders.push((real, attributes));
        }
        Ok(())
    }

    pub fn add_link(&mut self, name: &Path, target: PathBuf, attributes: Attributes) -> anyhow::Result<()> {
        let path = self.real_path(name)?;
        self.links.push((path, target, attributes));
        Ok(())
    }

    /// Returns the path to give to [`write_file`].
    pub fn add_file(&mut self, name: &Path) -> anyhow::Result<PathBuf> {
        let path = self.real_path(name)?;
        let exists = || match path.parent().is_some_and(|folder| self.new_folders.contains(folder)) {
            true => self.new_folders.contains(&path),
            false => fs::symlink_metadata(&path).is_ok(),
        };
        let occupied = exists() | !self.taken.insert(path.clone());
        let aside = || path.with_file_name(format!(".unpacking-{:016x}", fastrand::u64(..)));
        let written = if occupied { aside() } else { path.clone() };
        self.files.push((written.clone(), occupied.then_some(path)));
        Ok(written)
    }

    pub fn commit(mut self) -> anyhow::Result<()> {
        self.new_folders.clear();
        for (written, path) in std::mem::take(&mut self.files) {
            if let Some(Err(error)) = path.as_ref().map(|path| fs::rename(&written, path)) {
                fs::remove_file(written)?;
                Console.warning(format_args!("{}: {error}", path.unwrap_or_default().display()));
            }
        }
        for (path, target, attributes) in &self.links {
            // A folder stays, so that no real path found above can come to lead elsewhere.
            fs::remove_file(path).ok();
            match symlink(target, path) {
                Ok(()) => set_owner_and_time(path, attributes),
                Err(error) => Console.warning(format_args!("{}: {error}", path.display())),
            }
        }
        self.folders.sort_by(|(left, _), (right, _)| right.cmp(left));
        for (path, attributes) in &self.folders {
            set_owner_and_time(path, attributes);
            fs::set_permissions(path, Permissions::from_mode(attributes.mode & 0o7777)).ok();
        }
        Ok(())
    }

    fn real_path(&mut self, name: &Path) -> anyhow::Result<PathBuf> {
        let name = inside(name)?;
        let (Some(parent), Some(last)) = (name.parent(), name.file_name()) else { bail!("an entry has no name") };
        Ok(self.real_folder(parent)?.join(last))
    }

    fn real_folder(&mut self, name: &Path) -> anyhow::Result<PathBuf> {
        if let Some(real) = self.real_folders.get(name) {
            return Ok(real.clone());
        }
        let mut real = self.real_path(name)?;
        match fs::create_dir(&real) {
            Ok(()) => _ = self.new_folders.insert(real.clone()),
            Err(error) if error.kind() == io::ErrorKind::AlreadyExists => {
                real = real.canonicalize().with_context(|| format!("following {}", name.display()))?;
                ensure!(real.starts_with(&self.root), "refused, since {} leads outside the project", name.display());
                ensure!(real.is_dir(), "{} is a folder in the archive and a file in the project", name.display());
            }
            Err(error) => return Err(error).with_context(|| format!("making {}", name.display())),
        }
        self.real_folders.insert(name.into(), real.clone());
        Ok(real)
    }
}

impl Drop for Destination {
    fn drop(&mut self) {
        self.files.iter().for_each(|(written, _)| drop(fs::remove_file(written)));
        self.new_folders.iter().rev().for_each(|folder| drop(fs::remove_dir(folder)));
    }
}

pub fn write_file(path: &Path, content: &mut impl Read, attributes: Attributes) -> io::Result<u64> {
    let file = File::options().write(true).create_new(true).mode(0o600).open(path)?;
    let mut output = io::BufWriter::with_capacity(64 * 1024, &file);
    let length = io::copy(content, &mut output)?;
    output.into_inner()?;
    if let Some((uid, gid)) = attributes.owner {
        // Only root may give files away.
        fchown(&file, Some(uid), Some(gid)).ok();
    }
    file.set_permissions(Permissions::from_mode(attributes.mode & 0o7777))?;
    if let Some(time) = attributes.modified.and_then(|it| SystemTime::UNIX_EPOCH.checked_add(Duration::from_secs(it))) {
        file.set_modified(time)?;
    }
    Ok(length)
}

fn set_owner_and_time(path: &Path, attributes: &Attributes) {
    if let Some((uid, gid)) = attributes.owner {
        lchown(path, Some(uid), Some(gid)).ok();
    }
    if let Some(seconds) = attributes.modified {
        filetime::set_symlink_file_times(path, FileTime::now(), FileTime::from_unix_time(seconds as i64, 0)).ok();
    }
}

fn inside(name: &Path) -> anyhow::Result<PathBuf> {
    ensure!(name.as_os_str().len() < libc::PATH_MAX as usize, "an entry's name is too long for Linux");
    let mut clean = PathBuf::new();
    for part in name.components() {
        match part {
            Component::Normal(part) => clean.push(part),
            Component::CurDir => {}
            Component::ParentDir if clean.pop() => {}
            _ => bail!("refused, since the entry {} would land outside the project", name.display()),
        }
    }
    Ok(clean)
}
