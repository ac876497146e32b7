# shellcheck shell=sh
# Counts the primes below 40,000, slowly. It keeps the count in memory alone, and has no way to save or to resume.
number=2 count=0
while [ "$number" -lt 40000 ]; do
    factor=2
    while [ $((factor * factor)) -le "$number" ] && [ $((number % factor)) != 0 ]; do factor=$((factor + 1)); done
    [ $((factor * factor)) -le "$number" ] || count=$((count + 1))
    number=$((number + 1))
    if [ $((number % 200)) = 0 ]; then
        echo "step $number"
        sleep 0.05
    fi
done
echo "$count" > primes.txt
