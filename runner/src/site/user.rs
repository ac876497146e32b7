//! Looking up a user, and becoming one.

use std::ffi::{CStr, CString};
use std::io;
use std::mem::MaybeUninit;

use rustix::process::DumpableBehavior;

pub struct User {
    pub uid: u32,
    pub gid: u32,
    pub name: String,
    pub home: String,
}

impl User {
    /// By name or number, through the system's name service.
    pub fn find(wanted: &str) -> io::Result<Self> {
        let (mut entry, mut found) = (MaybeUninit::<libc::passwd>::uninit(), std::ptr::null_mut());
        let (name, mut buffer) = (CString::new(wanted)?, vec![0; 1 << 16]);
        // SAFETY: every pointer is to memory of ours that outlives the call, and the buffer's length is its own.
        let status = unsafe {
            match wanted.parse() {
                Ok(uid) => {
                    libc::getpwuid_r(uid, entry.as_mut_ptr(), buffer.as_mut_ptr(), buffer.len(), &mut found)
                }
                Err(_) => libc::getpwnam_r(
                    name.as_ptr(),
                    entry.as_mut_ptr(),
                    buffer.as_mut_ptr(),
                    buffer.len(),
                    &mut found,
                ),
            }
        };
        if found.is_null() {
            let unknown = || io::Error::other(format!("this host knows no user {wanted:?}"));
            return Err(if status == 0 { unknown() } else { io::Error::from_raw_os_error(status) });
        }
        // SAFETY: the call has filled the entry, whose strings end in NUL and lie in `buffer`.
        unsafe {
            let entry = entry.assume_init();
            let text = |text| CStr::from_ptr(text).to_string_lossy().into_owned();
            Ok(Self {
                uid: entry.pw_uid,
                gid: entry.pw_gid,
                name: text(entry.pw_name),
                home: text(entry.pw_dir),
            })
        }
    }

    /// For good, with the user's groups and no others. The user can then signal this process, but not read its
    /// memory, which holds the store's keys.
    pub(super) fn assume(&self) -> io::Result<()> {
        let name = CString::new(self.name.as_str())?;
        // SAFETY: the calls take plain numbers, and a string that ends in NUL and outlives them.
        if unsafe {
            libc::initgroups(name.as_ptr(), self.gid) != 0
                || libc::setgid(self.gid) != 0
                || libc::setuid(self.uid) != 0
        } {
            return Err(io::Error::last_os_error());
        }
        Ok(rustix::process::set_dumpable_behavior(DumpableBehavior::NotDumpable)?)
    }
}
