//! How commands run and print.

pub mod online;
pub mod sheet;
pub mod table;

pub fn counted(count: impl Into<u64>, noun: &str) -> String {
    match count.into() {
        1 => format!("1 {noun}"),
        count => format!("{count} {noun}s"),
    }
}
