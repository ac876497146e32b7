//! How a job's owner reaches its runner on the same host, with no agent or collector between them.

use std::io::{self, BufReader, Write};
use std::time::Duration;

use relume_protocol::command::LocalRequest;
use relume_protocol::event::json_line;
use relume_protocol::id::JobId;

use crate::socket::{Address, receive};

const PATIENCE: Duration = Duration::from_secs(2);

pub fn send(job: &JobId, request: &LocalRequest) -> io::Result<()> {
    Address::of_runner(job).connect()?.write_all(&json_line(request))
}

pub(super) fn listen(job: &JobId, tell: impl Fn(LocalRequest) + Send + 'static) -> io::Result<()> {
    let listener = Address::of_runner(job).listen()?;
    crate::spawn("wishes", move || {
        for stream in listener.incoming().flatten() {
            let is_owner = crate::socket::peer(&stream)
                .is_ok_and(|caller| caller.uid == rustix::process::geteuid().as_raw());
            if is_owner
                && stream.set_read_timeout(Some(PATIENCE)).is_ok()
                && let Some(request) = receive(&mut BufReader::new(stream))
            {
                tell(request);
            }
        }
    });
    Ok(())
}
