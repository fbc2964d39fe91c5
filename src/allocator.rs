//! Gives the queues of SSH sessions fresh pages, so that each costs only those that it touches.
//!
//! A session has four of 19 kB, which stay nearly empty. `malloc` would put them in memory that is resident already.

use std::{
    alloc::{GlobalAlloc, Layout, System},
    ops::Range,
    ptr::null_mut,
};

use libc::{MAP_ANONYMOUS, MAP_FAILED, MAP_PRIVATE, PROT_READ, PROT_WRITE};

const QUEUE_BYTES: Range<usize> = 16 * 1024..24 * 1024;
/// Not buffers of bytes, which are filled at once, nor anything that a page's start is not aligned for.
const QUEUE_ALIGNMENTS: Range<usize> = 2..4096;

pub struct Allocator;

fn is_mapped(layout: Layout) -> bool {
    QUEUE_BYTES.contains(&layout.size()) && QUEUE_ALIGNMENTS.contains(&layout.align())
}

// SAFETY: a block's layout alone says where it came from, and it goes back there.
unsafe impl GlobalAlloc for Allocator {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        if !is_mapped(layout) {
            return unsafe { System.alloc(layout) };
        }
        match unsafe {
            libc::mmap(null_mut(), layout.size(), PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0)
        } {
            MAP_FAILED => null_mut(),
            pages => pages.cast(),
        }
    }

    unsafe fn alloc_zeroed(&self, layout: Layout) -> *mut u8 {
        unsafe { if is_mapped(layout) { self.alloc(layout) } else { System.alloc_zeroed(layout) } }
    }

    unsafe fn dealloc(&self, block: *mut u8, layout: Layout) {
        match is_mapped(layout) {
            true => _ = unsafe { libc::munmap(block.cast(), layout.size()) },
            false => unsafe { System.dealloc(block, layout) },
        }
    }

    unsafe fn realloc(&self, block: *mut u8, layout: Layout, size: usize) -> *mut u8 {
        unsafe {
            let wanted = Layout::from_size_align_unchecked(size, layout.align());
            if !is_mapped(layout) && !is_mapped(wanted) {
                return System.realloc(block, layout, size);
            }
            let moved = self.alloc(wanted);
            if !moved.is_null() {
                moved.copy_from_nonoverlapping(block, size.min(layout.size()));
                self.dealloc(block, layout);
            }
            moved
        }
    }
}
