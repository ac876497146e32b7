fn main() -> Result<(), Box<dyn std::error::Error>> {
    println!("cargo::rerun-if-changed=proto/frame.proto");
    prost_build::Config::new()
        .extern_path(".relume.frame.Column", "super::Column")
        .compile_fds(protox::compile(["frame.proto"], ["proto"])?)?;
    Ok(())
}
